"""Waits that have one known cause, and that are recognised from the waiting thread and the threads around it."""

from collections.abc import Callable
from dataclasses import dataclass

from ...libraries import cpython, library_top, torch_core, users
from ...model.causes import Cause
from ..job import Actor
from ..wording.names import at
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule
from .workers import has_half_a_message, noticing_fix


@dataclass(frozen=True)
class _Row:
    """A test for one known kind of blocked thread, with its cause and the templates of its summary and fix."""

    applies: Callable[[WaitPath], object]
    cause: Cause
    summary: str
    evidence: str
    fix: str
    tier: Tier = Tier.FAULT
    missing: str | None = None  # If this is set, the one that it names is to blame, and not the waiter.


def _is_build_lock_stale(path: WaitPath) -> bool:
    if path.wait.kind != "file-lock" or not torch_core.BUILD_LOCK.on(path.stack):
        return False
    return not any(each.name.startswith(torch_core.BUILDER) for each in path.job.neighbours(path.actor.process))


def _joins_before_reading(path: WaitPath) -> bool:
    """Return whether a thread joins a child that is stuck flushing a queue, where their pipes could not be read."""
    job, process = path.job, path.actor.process
    if process.descriptors is not None or not cpython.PROCESS_JOIN.on(path.stack):
        return False
    return any(cpython.QUEUE_FLUSH.on(job.main(child).thread.stack) for child in job.children(process))


def _reenters_a_lock(path: WaitPath) -> bool:
    """Return whether a stack dump shows a signal handler or `__del__` awaiting a lock of the code it interrupted."""
    stack, inside = path.stack, library_top(path.stack)
    if path.wait.kind != "lock" or not cpython.THREADING.on(stack[:1]) or not path.alone_in_dump:
        return False
    taker = next((frame for frame in inside if frame not in cpython.THREADING), None)
    return taker is not None and any(frame.file == taker.file for frame in stack[len(inside) :])


def _is_pool_starved(path: WaitPath) -> bool:
    """Return whether each thread of the waiter's executor waits for a future that no thread has started."""
    name = path.actor.thread.name.rpartition("_")[0]
    if not (name and path.stuck and cpython.THREAD_POOL.on(path.stack)) or path.actor.process.errors:
        return False
    pool = [each for each in path.job.actors(path.actor.process) if each.thread.name.rpartition("_")[0] == name]
    return all(
        wait and wait.resource == "future" and not wait.owners for wait in map(path.context.graph.waits.get, pool)
    )


def _blocks_its_event_loop(path: WaitPath) -> bool:
    """Return whether a coroutine or a callback blocks on a future that no other thread is on its way to settle."""
    is_unattended = path.wait.resource == "future" and not path.wait.owners and not path.actor.process.errors
    if not (is_unattended and cpython.runs_in_an_event_loop(path.stack)):
        return False
    others = (each for each in path.wait.possible_releasers if isinstance(each, Actor))
    return all(path.context.graph.waits[each].kind in ("signal", "join") for each in others)


def _is_pool_task_lost(path: WaitPath) -> bool:
    """Return whether a thread awaits a `multiprocessing.Pool` whose workers are all idle, as after one has died."""
    job, actor = path.job, path.actor
    # The tracebacks after Ctrl-C may not show every worker.
    if actor.process.probe != "absent" or path.wait.resource != "pool result" or actor.thread.signalled:
        return False
    stacks = (job.main(child).thread.stack for child in job.children(actor.process))
    pool = [stack for stack in stacks if cpython.POOL_WORKER.on(stack)]
    return bool(pool) and all(map(cpython.is_idle_pool_worker, pool))


def _is_manager_lock_orphaned(path: WaitPath) -> bool:
    """Return whether a thread waits for a `multiprocessing.Manager` lock that no thread's stack shows as held."""
    job, process, own = path.job, path.actor.process, users(path.stack)
    if process.probe != "absent" or not own or not cpython.MANAGER_LOCK.on(path.stack):
        return False
    threads = [each for other in job.neighbours(process) for each in job.active(other)]
    frames = (frame for each in threads for frame in users(cpython.since_its_start(each.thread.stack)))
    unread = any(each.is_main and not each.thread.stack for each in threads)
    return job.source(own[0]).text.startswith("with ") and not (unread or any(job.source(f).within for f in frames))


_KILLED_FIX = "how a worker ended was not recorded: `hangdog run` records that. {noticing_fix}"

_ROWS = (
    _Row(
        lambda path: path.wait.kind == "stopped",
        "process-stopped",
        "{who} is suspended",
        "its state is T: a signal or a debugger has stopped it",
        "resume it with `kill -CONT {pid}`, then find what stopped it: Ctrl-Z, a profiler or a debugger.",
        tier=Tier.DEAD_END,
    ),
    _Row(
        lambda path: path.wait.kind == "input" and any(code.on(path.stack) for code in cpython.DEBUGGERS),
        "awaiting-input",
        "{who} waits for an answer in a debugger{at}",
        "it is reading standard input",
        cpython.BREAKPOINT_FIX,
    ),
    _Row(
        lambda path: path.wait.kind == "input",
        "awaiting-input",
        "{who} waits for an answer to a prompt{at}",
        "it is reading standard input",
        cpython.PROMPT_FIX,
    ),
    _Row(
        lambda path: path.actor.process.descriptor_limit and not path.guesses,
        "resource-exhausted",
        "{who} has run out of file descriptors{at}",
        "it has nearly all of its {limit} open, so it cannot open a file, nor send or receive a tensor",
        "see in `ls -l /proc/{pid}/fd` what it keeps open, and close that or raise `ulimit -n`. If those are tensors "
        "in /dev/shm, send fewer and larger ones, or call `torch.multiprocessing.set_sharing_strategy('file_system')`.",
    ),
    _Row(
        _is_pool_starved,
        "lock-cycle",
        "the tasks of a thread pool wait for other tasks{at}, and no thread is free to run those",
        "each of the pool's threads waits for a future that has not started",
        "do not wait in a task for another task of the same pool: give the inner ones a pool of their own.",
    ),
    _Row(
        _blocks_its_event_loop,
        "lock-cycle",
        "{who} blocks its own event loop while it waits for {what}{at}",
        "no task of that loop can run until the wait ends, and every other thread that could end it waits too",
        "`await` it there (`asyncio.wrap_future`, `asyncio.to_thread`): call no blocking wrapper on the loop.",
    ),
    _Row(
        _is_pool_task_lost,
        "worker-died",
        "{who} waits for a pool's result{at} while all its workers are idle, so the task was lost",
        "a pool replaces a worker that dies, but not the task that it had",
        _KILLED_FIX,
        missing="a worker",
    ),
    _Row(
        lambda path: path.actor.process.probe == "absent" and path.stuck and has_half_a_message(path),
        "worker-died",
        "{who} has read half a message{at}, and the process that was sending it is gone",
        "no living process is writing the rest",
        _KILLED_FIX,
        missing="a worker",
    ),
    _Row(
        _reenters_a_lock,
        "lock-cycle",
        "{who} waits for {what}{at} that it holds itself",
        "the code that wants the lock is also further up the same stack, and the dump shows no other thread",
        "take no lock in a signal handler or `__del__`: set a flag there, or use `queue.SimpleQueue`.",
    ),
    _Row(
        _joins_before_reading,
        "blocked-io",
        "{who} joins a child{at}, which cannot end until its queue has been read",
        "a process that exits waits for what it put on a queue to fit into the pipe",
        "empty the queue before `join()`.",
    ),
    _Row(
        _is_build_lock_stale,
        "orphaned-lock",
        "{who} waits for the `lock` file of an extension's build folder, and no build was seen in the job",
        "torch polls for that file to go, and a build that was killed leaves it behind",
        torch_core.BUILD_LOCK_FIX,
    ),
    _Row(
        _is_manager_lock_orphaned,
        "orphaned-lock",
        "{who} waits for a manager's lock{at}, which no living thread seems to hold",
        "no thread of the job is inside a `with` block, and a manager does not release the lock of a process that ends",
        "let a process that holds the lock finish before you end it, and take the lock with a time-out.",
        tier=Tier.LIKELY,
        missing="a process",
    ),
)


@PathRule
def known_wait(path: WaitPath) -> PathEnd | None:
    """Return a finding if a chain of waits ends in a known pattern, such as a debugger prompt or a stale lock file."""
    if not (row := next((each for each in _ROWS if each.applies(path)), None)):
        return None
    process = path.actor.process
    words = {"who": path.who, "what": path.wait.what, "at": at(path.stack), "pid": process.pid}
    words |= {"limit": process.descriptor_limit, "noticing_fix": noticing_fix(path)}
    summary, why, fix = (text.format(**words) for text in (row.summary, row.evidence, row.fix))
    culprits = [] if row.missing else [process]
    found = blame(path.job, row.cause, summary, culprits, path.here(depth=2), [why], fix)
    return PathEnd(row.tier, found, row.missing)
