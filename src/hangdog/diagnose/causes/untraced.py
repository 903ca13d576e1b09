"""Without a probe, whoever ended has left no trace. The wait that it left behind can still show that it is gone."""

from ...libraries import library_top
from ...model.base import Stack
from ...model.causes import Cause
from ...model.processes import Process
from ..frames import find
from ..job import is_forked
from ..names import at, place
from .base import blame
from .gone import SPAWN, has_half_a_message, noticing
from .reading import FAIR, STRONG, Reading, Trail

_WHY = "look for `Killed process` in `dmesg`: lack of memory is the usual reason."


def read(trail: Trail) -> Reading | None:
    if trail.actor.process.probe != "absent":
        return None
    return _lost_task(trail) or _torn_message(trail) or _unread_queue(trail) or _forked(trail) or _alone(trail)


def _lost_task(trail: Trail) -> Reading | None:
    job, stack = trail.job, trail.actor.thread.stack
    workers = [each for each in job.children(trail.actor.process) if _pool_depth(each) is not None]
    if trail.wait.what != "a pool result" or not workers or not all(map(_is_idle, workers)):
        return None
    if trail.actor.thread.signalled:  # Ctrl-C need not show every worker
        return None
    summary = f"{trail.who} waits for a pool's result{at(stack)} while all its workers are idle, so the task was lost"
    evidence = ["a pool replaces a worker that dies, but not the task that it had"]
    found = blame(job, "worker-died", summary, [], place(job, stack), evidence, f"{_WHY} {noticing(trail)}")
    return Reading(STRONG, found, "a worker (gone)")


def _pool_depth(process: Process) -> int | None:
    stack = process.main.stack if process.main else ()
    frame = find(stack, "multiprocessing/pool.py", "worker")
    return stack.index(frame) if frame else None


def _is_idle(worker: Process) -> bool:
    depth = _pool_depth(worker)
    return bool(
        depth and worker.main and find(worker.main.stack[depth - 1 : depth], "multiprocessing/queues.py", "get")
    )


def _torn_message(trail: Trail) -> Reading | None:
    job, stack = trail.job, trail.actor.thread.stack
    if not trail.stuck or not has_half_a_message(trail):
        return None
    summary = f"{trail.who} has read half a message{at(stack)}, and the process that was sending it is gone"
    evidence = ["no living process is writing the rest"]
    found = blame(job, "worker-died", summary, [], place(job, stack), evidence, f"{_WHY} {noticing(trail)}")
    return Reading(STRONG, found, "a worker (gone)")


def _unread_queue(trail: Trail) -> Reading | None:
    """A log shows no pipes, but a child that cannot flush its queue while its parent joins it needs none shown."""
    job, actor = trail.job, trail.actor
    if job.evidence.origin != "logs" or not find(actor.thread.stack, "multiprocessing/process.py", "join"):
        return None
    mains = map(job.main, job.children(actor.process))
    child = next((each for each in mains if find(each.thread.stack, "queues.py", "_finalize_join")), None)
    if child is None:
        return None
    stack = actor.thread.stack
    summary = f"{trail.who} joins a child{at(stack)}, which cannot end until its queue has been read"
    evidence = ["a process that exits waits for what it put on a queue to fit into the pipe"]
    fix = "empty the queue before `join()`."
    found = blame(job, "blocked-io", summary, [actor.process, child.process], place(job, stack), evidence, fix)
    return Reading(STRONG, found)


def _is_whole_dump(trail: Trail) -> bool:
    thread = trail.actor.thread
    return (
        trail.job.evidence.origin == "logs" and not thread.signalled and bool(thread.ident or trail.actor.process.name)
    )


def _forked(trail: Trail) -> Reading | None:
    """A forked child waits for a thread, and has no other."""
    job, wait, actor = trail.job, trail.wait, trail.actor
    process, stack = actor.process, actor.thread.stack
    if not _is_whole_dump(trail) or not is_forked(process) or process.errors:
        return None
    if wait.kind not in ("signal", "native") or wait.owners or wait.possible_releasers or find(stack[:2], "queues.py"):
        return None
    if find(stack[:2], "synchronize.py") or ((earlier := job.earlier(actor)) and earlier.thread.stack != stack):
        return None
    parent = job.parent(process)
    left_behind = [each for each in job.active(parent) if not each.is_main and each.thread.stack] if parent else []
    if wait.what == "an event" and not left_behind:
        return None  # often just a way to sleep
    # A dump lists no native threads, so such a wait counts only where it holds up another process.
    if wait.kind == "native" and len(trail.actors) == 1:
        return None
    summary = f"{trail.who} was forked and waits for {wait.what}{at(stack)}, but the dump shows no thread to release it"
    evidence = ["a fork copies locks, queues and pools, but only the thread that called it"]
    fix = f"create the thread, pool or client in the child on first use, or {SPAWN}."
    found = blame(job, "fork-unsafe", summary, [process], place(job, stack, depth=2), evidence, fix)
    return Reading(FAIR, found, "threads lost in the fork")


def _reentered(stack: Stack) -> bool:
    """The module that wants the lock was already running, when a signal handler or a finaliser cut in."""
    inside = library_top(stack)
    taker = next((frame for frame in inside if not frame.file.endswith("threading.py")), None)
    return taker is not None and any(frame.file == taker.file for frame in stack[len(inside) :])


def _alone(trail: Trail) -> Reading | None:
    """A dump that lists every thread, and has none that could release the wait. A live look would have proved it."""
    job, wait, actor = trail.job, trail.wait, trail.actor
    complete = _is_whole_dump(trail)
    in_process = find(actor.thread.stack[:1], "threading.py") or find(actor.thread.stack[:1], "logging/__init__.py")
    if not complete or not in_process or wait.kind not in ("signal", "lock") or wait.owners or wait.possible_releasers:
        return None
    if wait.what == "an event" or find(actor.thread.stack, "torch/utils/data/dataloader.py", "_get_data"):
        return None  # often just a way to sleep
    summary = f"{trail.who} waits for {wait.what}{at(actor.thread.stack)}, and no other thread is left"
    fix = "look further up for the exception that ended the other thread, and have it clean up in a `finally`."
    evidence = ["the dump shows no thread that could release it"]
    cause: Cause = "orphaned-lock" if wait.kind == "lock" else "producer-gone"
    if wait.kind == "lock" and find(actor.thread.stack[:1], "threading.py") and _reentered(actor.thread.stack):
        cause, summary = "lock-cycle", f"{trail.who} waits for {wait.what}{at(actor.thread.stack)} that it holds itself"
        evidence.append("the code that wants the lock is also further up the same stack")
        fix = "take no lock in a signal handler or `__del__`: set a flag there, or use `queue.SimpleQueue`."
    return Reading(FAIR, blame(job, cause, summary, [actor.process], place(job, actor.thread.stack), evidence, fix))
