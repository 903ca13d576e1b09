"""Generated evidence of a job with tensor, pipeline and data groups, and one planted fault.

Each node is one tensor group of 8 ranks. A rank has 12 threads, 2 loader workers, 4 groups and 56 descriptors.
"""

from hangdog.model.base import Frame, Source
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import FORMAT, Evidence, Series, Snapshot
from hangdog.model.processes import Descriptor, Loader, Process, Progress
from hangdog.model.threads import Call, Fetch, Hold, Lock, Reach, Syscall, Thread
from tests.support.evidence import SEEN_IN_FULL

PER_NODE, STAGES, CULPRIT = 8, 4, 412
CAUSES = {"loader": "lock-cycle", "mismatch": "collective-mismatch", "rendezvous": "rendezvous-incomplete"}

TORCH, PYTHON = "/opt/env/lib/python3.11/site-packages/torch/", "/opt/env/lib/python3.11/"
C10D = TORCH + "distributed/distributed_c10d.py"
OUTER = (*(Frame(f"/src/model/layer{n}.py", 10 + n, "forward") for n in range(30)), Frame("/src/train.py", 9, "main"))
BOOT = (Frame(PYTHON + "threading.py", 982, "run"), Frame(PYTHON + "threading.py", 1045, "_bootstrap_inner"))
FEEDER = (Frame(PYTHON + "threading.py", 327, "wait"), Frame(PYTHON + "multiprocessing/queues.py", 231, "_feed"), *BOOT)
SELECT = Frame(PYTHON + "selectors.py", 415, "select")
RETRIES = (Frame(TORCH + "utils/data/dataloader.py", 1310, name) for name in ("_try_get_data", "_get_data"))
FETCH = (SELECT, *RETRIES, *OUTER[-1:])
WORKER = (Frame(TORCH + "utils/data/_utils/worker.py", 350, "_worker_loop"), *FETCH[1:])
IDLE = (SELECT, Frame(PYTHON + "multiprocessing/queues.py", 113, "get"), *WORKER)
LOCKED = (Frame("/src/data.py", 31, "read"), Frame("/src/data.py", 40, "__getitem__"), *WORKER)
NATIVE = ("pt_gloo_runloop",) * 4 + ("gloo_tcp_loop",) * 3 + ("pt_autograd_0", "cuda-EvtHandlr")
SIZES = "Float[4096, 4096]"
ASLEEP, POLLING = Syscall("futex", False, address=1 << 40, shared=False), Syscall("poll", True)


def thread(tid, name, stack=(), syscall=ASLEEP, **more):
    ident = 139_000_000_000_000 + tid if stack else None
    more |= {"native": not stack, "reach": Reach(complete=True, nearby_complete=True) if stack else None}
    return Thread(
        tid, name, ident, "S", switches=1000 + tid, cpu_s=12.5, io_bytes=4096, syscall=syscall, stack=stack, **more
    )


def descriptors(pid, node, pipes, sockets=0, devices=0):
    found = [Descriptor("pipe", f"pipe:[{pid // 10}{n}]", n % 2 == 0, n % 2 == 1) for n in range(pipes)]
    for n in range(sockets):
        local, remote = (f"10.{each >> 8}.{each & 255}.1:{40000 + n}" for each in (node, n))
        found.append(
            Descriptor("tcp", f"socket:[{pid}{n}]", True, True, local=local, remote=remote, state="established")
        )
    return dict(enumerate(found + [Descriptor("other", "/dev/nvidiactl", path="/dev/nvidiactl")] * devices))


class LargeJob:
    def __init__(self, ranks, fault):
        self.size, self.fault, self.nodes = ranks, fault, ranks // PER_NODE

    def groups(self, rank):
        node, replica = rank // PER_NODE, PER_NODE * STAGES
        first = rank - rank % replica
        return {
            "world": range(self.size),
            f"tensor{node}": range(node * PER_NODE, (node + 1) * PER_NODE),
            f"pipeline{first + rank % PER_NODE}": range(first + rank % PER_NODE, first + replica, PER_NODE),
            f"data{rank % replica}": range(rank % replica, self.size, replica),
        }

    def look(self, node):
        """What the supervisor of one node sees."""
        ranks = range(node * PER_NODE, (node + 1) * PER_NODE)
        groups = {key: Group(each, key, "gloo", 1800.0) for rank in ranks for key, each in self.groups(rank).items()}
        processes = tuple(process for rank in ranks for process in self._family(rank))
        sources = {frame.key: Source("x = self.block(x)") for frame in (*OUTER, *LOCKED[:2])}
        points = tuple((1e9 + 60 * n, 14.0 * n) for n in range(64))
        history = tuple(Series("steps", points, p.node, p.pid, p.rank) for p in processes if p.rank is not None)
        return Evidence(FORMAT, "run", (Snapshot(1e9, processes, groups),), sources=sources, history=history)

    def _waits_in(self, rank):
        """The fault stops its tensor group, then its pipeline, then everyone else."""
        if rank // PER_NODE == CULPRIT // PER_NODE:
            return "tensor", "barrier" if rank == CULPRIT else "all_reduce", 101
        if rank // (PER_NODE * STAGES) == CULPRIT // (PER_NODE * STAGES):
            return "pipeline", "broadcast", 102
        return "data", "all_reduce", 103

    def _family(self, rank):
        pid, node = 1000 + 30 * (rank % PER_NODE), rank // PER_NODE
        kind, name, line = self._waits_in(rank)
        stack = (Frame(C10D, 3000, name), Frame("/src/parallel.py", line + 50 * (name == "barrier"), "sync"), *OUTER)
        main = thread(pid, "MainThread", stack, subjects=(Call(),))
        workers = [thread(pid + n, "pt_data_worker", IDLE, POLLING) for n in (1, 2)]
        if self.fault == "loader" and rank == CULPRIT:
            kind, fetch = "none", Fetch((pid + 1, pid + 2), (pid + 1,), 900)
            main = thread(pid, "MainThread", FETCH, POLLING, subjects=(fetch,))
            workers[0] = thread(pid + 1, "pt_data_worker", LOCKED, subjects=(Lock(7),), holds=(Hold(7, LOCKED[1]),))
        if self.fault == "rendezvous":
            if rank == CULPRIT:
                return
            kind, main = "none", thread(pid, "MainThread", (Frame(C10D, 1700, "init_process_group"), *OUTER[-1:]))
        memberships = []
        for key in self.groups(rank):
            done = tuple(Operation(n, "all_reduce", SIZES, thread=main.ident) for n in range(895, 901))
            operation = Operation(901, name, SIZES, thread=main.ident, age_s=20.0, timeout_s=1800.0, stack=stack)
            pending = (operation,) if key.startswith(kind) else ()
            memberships.append(Membership(key, 900 + len(pending), pending, done, (main.ident,)))
        side = [thread(pid + 10 + n, name) for n, name in enumerate(NATIVE)]
        side += [thread(pid + 20 + n, "QueueFeederThread", FEEDER, origin=FETCH) for n in (0, 1)]
        loader = Loader(OUTER[-1:], OUTER[-1:], 5000, 2, training=True, passes=1, served=901, total=901)
        common = {"node": f"node{node}", "name": "python train.py", "probe": "answered", "rss": 1 << 31} | SEEN_IN_FULL
        del common["descriptors"]
        yield Process(
            pid,
            rank=rank,
            world_size=self.size,
            joined=True,
            threads=(main, *side),
            descriptors=descriptors(pid, node, pipes=8, sockets=24, devices=24),
            progress=Progress(900, 901, loaders=(loader,)),
            memberships=tuple(memberships),
            **common,
        )
        for worker in workers:
            threads = (worker, thread(worker.tid + 22, "QueueFeederThread", FEEDER, origin=WORKER))
            fds = descriptors(pid, node, pipes=8, devices=24)
            yield Process(worker.tid, parent=pid, threads=threads, descriptors=fds, origin=FETCH, **common)
