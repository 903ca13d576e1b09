"""Lists every cause that a finding can name, with its description and fixes."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "collective-mismatch",
    "uneven-data",
    "rank-exception",
    "rank-exited",
    "rendezvous-incomplete",
    "network-unreachable",
    "worker-died",
    "orphaned-lock",
    "fork-unsafe",
    "lock-cycle",
    "producer-gone",
    "blocked-io",
    "busy-loop",
    "process-stopped",
    "awaiting-input",
    "exit-blocked",
    "resource-exhausted",
    "gpu-stuck",
    "gpu-fault",
    "unknown",
]


@dataclass(frozen=True)
class CauseHelp:
    """Holds the text that `hangdog causes CAUSE` prints. Code in it is in backticks."""

    brief: str
    what: str
    recognised: str
    fixes: tuple[str, ...]  # the likeliest first
    lookalikes: dict[Cause, str]  # and how that one differs


CATALOGUE: dict[Cause, CauseHelp] = {
    "collective-mismatch": CauseHelp(
        "ranks wait in different collectives, orders or groups",
        "Every rank of a group must make the same collective calls in the same order. One rank made a call that the "
        "others did not, or skipped one, and now each waits for a partner that is waiting somewhere else. The call is "
        "often hidden: saving a checkpoint, logging with `sync_dist=True`, gathering metrics, a sharded model's "
        "`state_dict()` and even the forward pass of a DDP model with buffers all communicate.",
        "The ranks are blocked in unfinished operations that cannot pair up, and no other thread could make the "
        "missing call. The blame goes to the rank whose call sits under a test on the rank, or else to the minority.",
        (
            "If the call is under `if rank == 0` or `is_main_process`, move it out. Make the call on every rank, and "
            "guard only the printing or the writing of the file.",
            "To evaluate on one rank, call `model.module`, not the DDP wrapper.",
            "If a branch depends on the data (a skipped batch, a NaN check, early stopping), `all_reduce` the decision "
            "so that all ranks take the same branch.",
            "If some batches leave parameters without a gradient, give DDP `find_unused_parameters=True`.",
            "Use several groups in the same order on every rank. In a ring of sends, use `batch_isend_irecv`.",
            "A longer time-out does not help: the calls can never match.",
        ),
        {
            "uneven-data": "the ranks diverged because one ran out of batches",
            "rank-exception": "an exception made one rank skip its call",
            "network-unreachable": "all ranks are in the same call",
        },
    ),
    "uneven-data": CauseHelp(
        "ranks ran different numbers of batches",
        "One rank came to the end of its loop and went on to validation, a checkpoint or a barrier. The others have "
        "another batch, and wait for that rank's gradients. It happens at the end of an epoch, and not in the "
        "epochs in which the counts happen to agree.",
        "The ranks wait in calls that cannot pair up, and their loaders show that one ran out, or was left, while the "
        "others were still in the same pass.",
        (
            "Give every rank the same number of batches. `DistributedSampler` does that; dealing out files, filtering "
            "samples or packing batches by length on each rank does not.",
            "If the length is known when the epoch starts, `all_reduce` it with `ReduceOp.MIN` and stop there. For a "
            "stream, train for a fixed number of steps and repeat the data.",
            "If the loop has a `break`, base it on a value that is the same on every rank.",
            "With plain DDP, put the loop in a `with model.join()` block. That covers DDP's collectives, not your own.",
        ),
        {
            "collective-mismatch": "the batch counts agree, and a rank took another branch",
            "rank-exited": "the rank with fewer batches has already ended",
        },
    ),
    "rank-exception": CauseHelp(
        "a rank raised, perhaps into a handler that swallowed it",
        "One rank raised an exception and so missed a call that the others are waiting in. You may never have seen "
        "it: a handler logged it and carried on, or a thread kept the process from exiting, so the launcher saw no "
        "failure. Time-outs on the other ranks are only its consequence.",
        "The rank is still handling an exception, died of one, or raised or logged one just before it diverged from "
        "the others. The report gives the exception and the line that raised it.",
        (
            "Fix the exception in the report. The hang goes with it.",
            "Do not catch and continue on one rank. Raise again, so that the launcher ends the job, or `all_reduce` a "
            "flag so that all ranks skip the batch together.",
            "Keep `barrier()` and other collectives out of `except` and `finally` blocks.",
            "Start background threads with `daemon=True`, so that a failed rank can exit.",
        ),
        {
            "rank-exited": "the rank ended without an exception",
            "producer-gone": "a helper thread raised, not the training loop",
        },
    ),
    "rank-exited": CauseHelp(
        "a rank finished or died and the others wait",
        "A rank returned early, called `sys.exit`, crashed or was killed, and the others still expect it. They may "
        "not notice: a launcher takes exit status 0 for success, and a child that the rank forked keeps its sockets "
        "open.",
        "A member of the group has ended while the others wait in an operation that needs it. The report says how it "
        "ended, where that is known.",
        (
            "Status 0: look for a `return`, `break` or `sys.exit` that only this rank takes, such as early stopping. "
            "Broadcast the decision.",
            "SIGKILL: suspect the out-of-memory killer or the scheduler. Look in `dmesg -T` or `sacct -j JOB`.",
            "SIGSEGV or SIGABRT: native code crashed. Run with `PYTHONFAULTHANDLER=1` to get its Python line.",
            "Start the job with `torchrun` or `srun --kill-on-bad-exit`, which end all ranks when one fails.",
        ),
        {
            "rank-exception": "there is an exception to fix",
            "resource-exhausted": "the rank is known to have run out of memory",
            "rendezvous-incomplete": "the rank never joined",
        },
    ),
    "rendezvous-incomplete": CauseHelp(
        "a group or the store waits for a rank that never joins",
        "`init_process_group`, `new_group` or a read from the store waits until every expected rank has arrived, and "
        "one has not. It was never started, failed early, or is looking at another address.",
        "Ranks wait in the store or in the making of a group, and fewer have arrived than the world size says. A "
        "latecomer could still connect, so the verdict is usually `stalled`.",
        (
            "Check that the world size equals the number of processes really started: nodes times processes per node. "
            "Under Slurm, compare `--ntasks-per-node` with what the script expects.",
            "Read the start of the missing rank's log. It may have failed on an import.",
            "Give every node the same `MASTER_ADDR` and `MASTER_PORT`, and every process its own `RANK`. Check that "
            "each node can connect to that port, and that no earlier job still holds it.",
            "Call `new_group` on every rank, members or not, in the same order.",
        ),
        {
            "network-unreachable": "all ranks joined, and the link failed afterwards",
            "blocked-io": "the missing rank is alive, and stuck on storage before it joins",
        },
    ),
    "network-unreachable": CauseHelp(
        "all are in the same collective and the link is dead",
        "The ranks agree on what to do, and the data does not arrive. The fault is in a link, a firewall or the "
        "choice of interface, not in the training code.",
        "Every member is in the same operation, and a connection between them has data that goes unacknowledged, or "
        "the logs show a transport error. A link can come back, so this is not called `hung`.",
        (
            "If it never worked, name the interface that the nodes share in `NCCL_SOCKET_IFNAME` or "
            "`GLOO_SOCKET_IFNAME`. Ranks connect on arbitrary ports, so a firewall must allow more than `MASTER_PORT`.",
            "If it worked until now, check the named node's link (`ip -s link`, `ibstat`) and restart without it.",
            "Run with `NCCL_DEBUG=INFO` to see which transport is used. `NCCL_IB_DISABLE=1` rules out InfiniBand, and "
            "`NCCL_P2P_DISABLE=1` the direct paths between GPUs. Both cost speed: use them as tests.",
        ),
        {
            "collective-mismatch": "the calls have the same name but other sizes or groups",
            "gpu-stuck": "one rank's GPU never reaches the collective",
        },
    ),
    "worker-died": CauseHelp(
        "a worker's result is awaited and the worker is gone",
        "A loader or pool worker was killed or crashed with work in hand, and nobody will do that work again. "
        "`multiprocessing.Pool` replaces the worker but not its task. A worker killed while sending leaves half a "
        "message, and the reader waits for the rest.",
        "A thread waits for a result, the worker that owed it has ended, and nobody else can supply it. The report "
        "says how the worker ended, where that is known.",
        (
            "SIGKILL nearly always means that memory ran out. Use fewer workers, a lower `prefetch_factor` or a "
            "higher memory limit.",
            "SIGBUS usually means that `/dev/shm` is full. In Docker, raise `--shm-size`.",
            "SIGSEGV comes from a native library, often on one bad sample. Run with `num_workers=0` to find it.",
            "Use `concurrent.futures.ProcessPoolExecutor` in place of `Pool`: it raises when a worker dies. In a "
            "prefetcher of your own, wait on the workers' `sentinel` as well as on their results.",
        ),
        {
            "orphaned-lock": "the others wait for a lock that the worker took with it",
            "fork-unsafe": "the worker is alive, and stuck",
            "resource-exhausted": "the worker is alive, and could not send its batch",
        },
    ),
    "orphaned-lock": CauseHelp(
        "a lock's holder is gone",
        "A thread or a process ended while it held a lock, and nothing releases it. This may be a `threading.Lock` "
        "after an exception, the lock inside a `multiprocessing.Queue` after a kill, or a lock file from an earlier "
        "run.",
        "A thread waits for a lock whose holder has ended, and no live thread can reach it. Anyone could delete a "
        "lock file, so a wait for one is only `stalled`.",
        (
            "Write `with lock:` in place of `acquire()` and `release()`, so that an exception releases it.",
            "If the holder was killed, find out why; memory is the usual reason. Never `terminate()` a process that "
            "uses a shared queue. With a pipe for each worker there is no shared lock to lose.",
            "If it is a lock file, make sure that no other job is using it, then delete it. An interrupted build of a "
            "torch extension leaves one named `lock` under `~/.cache/torch_extensions`.",
        ),
        {
            "fork-unsafe": "the holder is alive in the parent, and the child has a locked copy",
            "lock-cycle": "the holder is alive, and waiting too",
        },
    ),
    "fork-unsafe": CauseHelp(
        "a forked child waits on a lock or a thread pool that did not survive the fork",
        "A fork copies all of a process's memory but only one of its threads. A lock that another thread held at that "
        "instant stays locked in the child for ever, and an OpenMP pool waits for threads that are not there. With a "
        "lock it is a matter of timing, so it can happen after days, typically when an epoch or a validation starts "
        "new workers.",
        "A forked process waits, with no time-out, on a lock or a pool in its own memory, and none of its threads can "
        "wake it. The report says what the parent's threads were doing at the fork, where that was seen.",
        (
            'Do not fork: give the DataLoader `multiprocessing_context="spawn"` or `"forkserver"`, and use '
            '`multiprocessing.get_context("spawn")` for your own processes. The dataset must be picklable, and the '
            'script needs its `if __name__ == "__main__":` guard.',
            "Add `persistent_workers=True`, so that workers start once and not in every epoch.",
            "If you must fork, open files and clients, and make locks, in `worker_init_fn`.",
            "For OpenMP, keep the child to one thread, with `torch.set_num_threads(1)` or "
            "`threadpoolctl.threadpool_limits(1)`. `OMP_NUM_THREADS=1` is a quick test.",
        ),
        {
            "orphaned-lock": "the holder ended, and no fork is involved",
            "blocked-io": "the child waits on a connection that it shares with its parent",
        },
    ),
    "lock-cycle": CauseHelp(
        "threads or processes wait on each other",
        "Each holds something that the next one needs. Two locks taken in opposite orders are the classic case, but "
        "a link can also be a logging handler's lock, a full pipe, a `join()`, a file lock or a barrier.",
        "Following each wait to whoever could end it leads back to the start. The report lists every link.",
        (
            "Break any one link in the report's chain; one is enough.",
            "Take locks in the same order everywhere.",
            "Release a lock before you log, run a callback, join a thread or enter a collective.",
            "Read a child's output or queue before you wait for the child. `communicate()` does both.",
            "In a Ray actor, do not `ray.get` a call that calls this actor back.",
        ),
        {
            "orphaned-lock": "the chain ends at a holder that is gone",
            "collective-mismatch": "every link is a collective",
        },
    ),
    "producer-gone": CauseHelp(
        "the thread at the other end of a queue, event or future is gone",
        "A thread waits for something that another thread was to deliver, and that thread has ended. Typically a "
        "prefetch thread raised on a bad record and never queued its end marker. The hang comes a little later, once "
        "the queue is empty.",
        "A thread waits on a queue, event or future that no live thread can reach. If one still can, such as a "
        "monitor that reads the queue's size, the verdict is `stalled` and the report names it.",
        (
            "Fix the exception that ended the thread, if the report shows one.",
            "Have the producer queue its end marker in a `finally` block, and pass its exception on to the consumer.",
            "Wait with `get(timeout=...)` in a loop that checks `thread.is_alive()`.",
        ),
        {"worker-died": "the producer was a process", "blocked-io": "the producer is alive, and waits for its input"},
    ),
    "blocked-io": CauseHelp(
        "a read, write, connect or file lock does not return",
        "The job waits on a file system, a server, a pipe or a file lock, and gets no answer. Most network clients "
        "wait for ever unless they are given a time-out, and a write to a pipe blocks once nobody reads it.",
        "The chain of waits ends at a thread that stays in one system call. If the other end is outside the job it "
        "could still answer, so the verdict is `stalled`. Storage that is merely very slow looks the same for a while.",
        (
            "A server: set a time-out, such as `requests.get(url, timeout=60)`, and retry a few times.",
            "A file: try `timeout 5 stat PATH` on that node. If that sticks too, the mount is at fault. A process in "
            "state D may not die until the mount is back.",
            "A pipe to a subprocess: read everything that you opened with `PIPE`, `stderr` too, or send it to a file.",
            "A file lock: `lslocks` shows who holds it on that node.",
        ),
        {"awaiting-input": "the read is from standard input", "busy-loop": "the code keeps trying again"},
    ),
    "busy-loop": CauseHelp(
        "code runs without progress",
        "A thread keeps running, and the job gets nowhere: a retry with no limit, a poll for something that never "
        "comes, or a regular expression that backtracks. In a distributed job the other ranks wait for it in a "
        "collective.",
        "The chain of waits ends at a thread that uses CPU while no step or batch finishes. Nobody can prove that it "
        "will never end, so the verdict is `stalled`. Long but useful work, such as compiling, can look the same.",
        (
            "Read the loop at the reported line, and ask what ends it. Give it a limit, and raise with the sample's "
            "index when the limit is reached.",
            "For a regular expression, remove nested repeats such as `(.*)*`, or limit the length of the input.",
            "If the work is only slow, raise `--stall-after`.",
        ),
        {
            "gpu-stuck": "the thread uses a whole core only to wait for the GPU",
            "orphaned-lock": "the loop polls a stale lock file",
        },
    ),
    "process-stopped": CauseHelp(
        "a process is suspended",
        "A process was paused and never resumed: by Ctrl-Z, by SIGSTOP, by a debugger or a profiler, or because a "
        "background job touched the terminal. It still counts as alive, so whoever needs it goes on waiting.",
        "The chain of waits ends at a process in state T or t. One signal would wake it, so the verdict is `stalled`.",
        (
            "Run `kill -CONT PID` on its node. Unless a time-out has passed, the job goes on with nothing lost.",
            "If `TracerPid` in `/proc/PID/status` is not 0, detach that debugger or profiler.",
            "If it stops again at once, it is using the terminal from the background. Run `fg`, or start the job with "
            "`< /dev/null`.",
        ),
        {"awaiting-input": "the process waits at a prompt", "blocked-io": "the process is in state D"},
    ),
    "awaiting-input": CauseHelp(
        "a prompt or a debugger waits on standard input",
        "The job asked a question and nobody is there to answer: a forgotten `breakpoint()`, a tracker's login, or a "
        "request to trust remote code. The prompt may be buried in the log or never have been flushed.",
        "The chain of waits ends at a thread that reads standard input or the terminal. Someone could still type, so "
        "the verdict is `stalled`.",
        (
            "If the job has a terminal, answer there. In pdb, `c` continues.",
            "Remove the breakpoint. `PYTHONBREAKPOINT=0` switches off `breakpoint()`, though not `pdb.set_trace()`.",
            "Log in beforehand, or give the answer as an argument or an environment variable.",
            "Start unattended jobs with `< /dev/null`, so that a prompt fails at once.",
        ),
        {"blocked-io": "the read is from a file, a pipe or a socket", "process-stopped": "the process is suspended"},
    ),
    "exit-blocked": CauseHelp(
        "the work is done and the process cannot exit",
        "The script has reached its end, and Python is waiting for a thread that is not a daemon, for a child "
        "process, or for a `multiprocessing.Queue` to hand over items that nobody reads. The job keeps its GPUs all "
        "the while.",
        "The main thread is in the interpreter's shutdown or in an exit handler, and waits there for something that "
        "does not end.",
        (
            "Check that your last checkpoint is complete. If it is, ending the job costs no training.",
            "Stop and join the reported thread or process before the script ends, or start it with `daemon=True`.",
            "Empty a queue before its reader stops. If its items do not matter, call `queue.cancel_join_thread()`.",
            "Close pools, writers and trackers yourself, and call `destroy_process_group()` on every rank.",
        ),
        {"rank-exception": "the script ended because it raised, so the work is not done"},
    ),
    "resource-exhausted": CauseHelp(
        "memory, shared memory or descriptors ran out",
        "Something ran out where the error could not stop the job. A worker that cannot put a batch into shared "
        "memory drops it and lives on, and the loop waits for that batch. When memory runs out, the kernel kills a "
        "process without telling the others.",
        "A process that the job depends on failed to allocate, or was ended by the out-of-memory killer.",
        (
            "Shared memory: look at `df -h /dev/shm`. Raise `--shm-size` in Docker, or mount an `emptyDir` with "
            "`medium: Memory` there in Kubernetes. Fewer workers and smaller batches need less.",
            "Memory: use fewer workers or raise the limit. If use grows through an epoch, keep the dataset's index in "
            "a NumPy or Arrow array: each worker gradually copies a list of Python objects.",
            "Descriptors: raise `ulimit -n`, and `clone()` any tensor that you keep from a loader's batch.",
            "GPU memory: use a smaller batch, and do not catch the error on one rank alone.",
            "Ray resources: compare the request with `ray status`. An actor keeps its resources until it ends.",
        ),
        {"worker-died": "a worker is gone, and nothing shows why", "rank-exited": "the same, for a rank"},
    ),
    "gpu-stuck": CauseHelp(
        "a kernel never ends",
        "The job waits for work that it gave to a GPU, and that work does not finish. CUDA runs behind Python, so the "
        "line that waits (`.item()`, `.cpu()`, `synchronize()`) is seldom the line that launched the kernel.",
        "A thread stays in a CUDA synchronisation, the GPU is busy, and no rank is missing from a collective. 100% "
        "utilisation is no sign of health: a GPU that only waits shows the same, at low power.",
        (
            "Run with `CUDA_LAUNCH_BLOCKING=1`, so that the stack shows the line that launched the kernel.",
            "If it is always the same line, suspect a custom, Triton or compiled kernel, and try plain PyTorch.",
            "If it is always the same GPU, look for `Xid` in `dmesg -T` and restart without that node.",
        ),
        {
            "collective-mismatch": "the kernel is a collective that waits for another rank",
            "gpu-fault": "the driver reports an error",
        },
    ),
    "gpu-fault": CauseHelp(
        "the device or driver reports a fault",
        "A GPU has dropped off the bus, has a memory error that cannot be corrected, or has lost a link or its "
        "firmware. Its rank stops or crashes, and every other rank waits for it.",
        "The driver reports a serious Xid, an uncorrected ECC error or a lost device for a GPU that the job uses.",
        (
            "Restart from the last checkpoint without that node. Send the Xid, the GPU's UUID and the output of "
            "`nvidia-bug-report.sh` to whoever runs the machine.",
            "Xid 79 needs a reboot. Xid 48, 64, 95, 119 and 120 need at least a reset of the GPU.",
            "Xid 13 and 31 are more often a bad memory access by the program. If they follow the job from GPU to GPU, "
            "run it under `compute-sanitizer`.",
        ),
        {"gpu-stuck": "the driver reports nothing", "network-unreachable": "the GPUs are healthy, and a link is not"},
    ),
    "unknown": CauseHelp(
        "the finding says where the job waits and what to collect next",
        "The job is not moving, and the evidence fits no cause well enough to name one. hangdog says so rather than "
        "guess.",
        "The chain of waits ends at a wait that hangdog does not understand, or at a process that it could not see.",
        (
            "Start at the reported line: that is where the waiting ends up. Then read what the report lists as unseen.",
            "If the report came from logs or from `hangdog attach`, run the job under `hangdog run`, which sees more.",
            "If the thread is in native code, `py-spy dump --native --pid PID` shows where. It needs ptrace.",
            "If the job goes on by itself, it was only slow: raise `--stall-after`.",
        ),
        {},
    ),
}
