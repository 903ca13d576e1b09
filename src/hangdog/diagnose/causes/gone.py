"""Waits whose releaser is gone: it died, it ended, or a fork left it behind."""

from collections.abc import Iterator

from ...libraries import users
from ...libraries.openmp import is_openmp
from ...libraries.torch_data import awaits_work, is_loader_worker
from ...model.base import Frame
from ...model.processes import Error, Process
from ...model.threads import Lock, PastThread
from ..frames import find, short
from ..job import is_forked
from ..names import at, ending_text, error_text, location, past_name, place, process_name
from ..proof.waits.loaders import is_fetching, owing_workers
from ..proof.waits.locks import same_name
from . import tasks
from .base import blame, exhausted
from .deaths import why_it_died
from .reading import CERTAIN, FAIR, STRONG, WEAK, Reading, Trail

OLD_NEWS_S = 600  # a death this long before the last progress did not stop the job
JUST_BEFORE_S = 5

SPAWN = 'start the child with `spawn` or `forkserver` (`multiprocessing_context="spawn"` for a DataLoader)'


def read(trail: Trail) -> Reading | None:
    wait, call = trail.wait, trail.actor.thread.syscall
    between_processes = wait.kind in ("pipe", "semaphore") or bool(call and call.shared)
    if (
        between_processes
        or wait.what == "a pool result"
        or is_fetching(trail.actor)
        or (wait.kind == "socket" and wait.owners)
    ):
        return None if wait.kind == "lock" and wait.owners else _dead_worker(trail) or _dropped_item(trail)
    if wait.kind == "loader":
        return _dropped_item(trail)
    if wait.kind in ("lock", "signal", "native", "join") and (left := _left_behind(trail)):
        return left
    idle_pool_thread = find(trail.actor.thread.stack[:1], "concurrent/futures/thread.py")
    if wait.kind in ("lock", "signal", "socket") and not wait.owners and not idle_pool_thread:
        if wait.kind != "socket":
            return _dead_thread(trail)
        if trail.actor.thread.tasks:
            return (None if _failure(trail.actor.process) else tasks.read(trail)) or _dead_thread(trail)
    return None


def _suspects(trail: Trail) -> Iterator[tuple[int, float, Process]]:
    """The waiter's relatives that have ended, each with how much its end explains, and when that was."""
    job, waiter = trail.job, trail.actor.process
    parent = job.parent(waiter)
    family = job.children(waiter) + ([parent, *job.children(parent)] if parent and waiter.multiprocessing else [])
    for process in family:
        if not process.exit or process.rank is not None or not _is_worker(process):
            continue
        when = process.exit.time or job.now.time
        before_the_quiet_s = job.now.time - (job.evidence.quiet_s or 0) - when
        if before_the_quiet_s > OLD_NEWS_S:
            continue
        if process.exit.code != 0 and not process.exit.asked:
            yield STRONG + 5, when, process
        elif (trail.stuck or _is_lock(trail)) and not is_loader_worker(process) and not is_fetching(trail.actor):
            # Workers finish and are terminated all the time, so that counts only if it was the last thing to happen.
            yield FAIR + 10 if before_the_quiet_s < JUST_BEFORE_S else WEAK + 5, when, process


def _is_lock(trail: Trail) -> bool:
    return (
        trail.wait.kind == "lock"
        or find(trail.actor.thread.stack, "multiprocessing/managers.py", "acquire", "__enter__") is not None
    )


def _dead_worker(trail: Trail) -> Reading | None:
    job = trail.job
    weight, _, worker = max(_suspects(trail), key=lambda suspect: suspect[:2], default=(0, 0, None))
    if not worker or not (ending := worker.exit):
        return None
    name, death = process_name(job, worker), why_it_died(job, worker)
    raised = next((error for error in worker.errors if error.kind == "uncaught"), None)
    what = f"raised {error_text(raised)}" if raised else ending_text(ending)
    locations = place(job, raised.stack if raised else ending.stack, "failed here")
    locations += place(job, trail.actor.thread.stack) + place(job, worker.origin, "started here")
    if _is_lock(trail):
        lock = trail.wait.what if trail.wait.kind == "lock" else "a manager's lock"
        summary = f"{trail.who} waits for {lock}, and {name}, which could have held it, {what}"
        fix = "a lock is not released when its process dies. Let its holder finish, and take the lock with a time-out."
        finding = blame(job, "orphaned-lock", summary, [worker], locations, death.evidence, fix)
    else:
        summary = f"{name} {what}, and {trail.who} still waits for {trail.wait.what}"
        mend = "have a worker say when it leaves." if ending.code == 0 else "mend what ended the worker."
        fix = f"{death.fix or mend} {noticing(trail)}"
        torn = "it died while sending, so half a message is in the pipe" if has_half_a_message(trail) else None
        finding = blame(
            job, "worker-died", summary, [worker], locations, [f"{name} {what}", torn, *death.evidence], fix
        )
    finding.evidence = finding.evidence or [finding.summary]
    return Reading(weight, finding, missing=f"{name} (gone)")


def _is_worker(process: Process) -> bool:
    """Not a command that the job ran and saw the end of. A zombie has not been seen to."""
    return process.multiprocessing or process.fork is not None or not find(process.origin, "subprocess.py")


def has_half_a_message(trail: Trail) -> bool:
    stack = trail.actor.thread.stack
    return len(stack) > 1 and "self._recv(size)" in trail.job.source(stack[1]).text


def noticing(trail: Trail) -> str:
    if is_fetching(trail.actor):
        return "`hangdog run --heal` rebuilds a DataLoader's workers when one dies."
    if trail.wait.what == "a pool result":
        return "`multiprocessing.Pool` loses the task of a dead worker; `ProcessPoolExecutor` raises instead."
    return "To notice next time, wait with a time-out and check `is_alive()` on the workers."


def _dropped_item(trail: Trail) -> Reading | None:
    """A queue's feeder thread drops what it cannot send, and its process carries on as if it had."""
    job, actor = trail.job, trail.actor
    asking = trail.actors[-2:-1]
    lost_batch = awaits_work(actor.thread.stack) and any(
        is_fetching(each) and any(actor.process is owing for owing in owing_workers(job, each)) for each in asking
    )
    senders = [asking[0].process, actor.process] if lost_batch else [actor.process, *job.children(actor.process)]
    failures = [(each, error) for each in senders for error in each.errors if error.kind == "feeder"]
    if not (failures and trail.wait.kind != "loader") and not lost_batch:
        return None
    sender, error = failures[-1] if failures else (actor.process, None)
    name, item = process_name(job, sender), "the batch" if lost_batch else "an item"
    locations = place(job, trail.actors[-2 if lost_batch else -1].thread.stack)
    if error is None:
        summary = f"{name} owes the next batch but is idle, so the batch was lost on its way"
        fix = "look for a traceback from the worker in the job's output, and at the free space in /dev/shm."
        return Reading(WEAK, blame(job, "unknown", summary, [sender], locations, [summary], fix), "nobody")
    evidence = [
        f"its queue's feeder thread raised {error_text(error)}",
        "a feeder that fails drops the item and tells nobody",
    ]
    if resource := exhausted(error):
        summary = f"{name} ran out of {resource[0]} while sending {item}, which was dropped"
        finding = blame(job, "resource-exhausted", summary, [sender], locations, evidence, resource[1])
    else:
        fix = "send only what can be pickled: tensors, arrays and plain containers, not lambdas, generators or locks."
        finding = blame(
            job, "producer-gone", f"{name} could not send {item}, which was dropped", [sender], locations, evidence, fix
        )
    return Reading(STRONG + 10, finding, "nobody")


def _left_behind(trail: Trail) -> Reading | None:
    job, actor, wait = trail.job, trail.actor, trail.wait
    process, call = actor.process, actor.thread.syscall
    if not is_forked(process) or any(owner is not actor for owner in wait.owners) or _failure(process):
        return None
    fork, openmp = process.fork, bool(call and is_openmp(call))
    if (wait.may_move_because and not openmp and wait.kind != "lock") or not (
        trail.stuck or openmp or not wait.possible_releasers
    ):
        return None
    here = place(job, actor.thread.stack, depth=2)
    forked_at = place(job, process.origin, "forked here")
    if wait.kind == "native":
        if fork and not fork.native_threads and not fork.threads:
            return None
        had = f"the parent had {fork.native_threads} native threads, and a fork copies none" if fork else None
        summary = f"{trail.who} was forked and waits for {wait.what}, whose threads exist only in the parent"
        fix = f"{SPAWN}, or keep the pool from starting before the fork" + (
            " (`OMP_NUM_THREADS=1`)." if openmp else "."
        )
        evidence = [had, "no thread in the child can wake it"]
        return Reading(
            CERTAIN,
            blame(job, "fork-unsafe", summary, [process], here + forked_at, evidence, fix),
            "threads lost in the fork",
        )
    holder, frame = _holder_at_fork(trail)
    inherited = bool(wait.owners) and _holds_since_before_the_fork(trail)
    if (
        (wait.owners and not inherited)
        or (fork and not fork.threads and not inherited)
        or (wait.kind != "lock" and not _was_started_before(trail))
    ):
        return None
    name = past_name(holder) if holder else "the parent" if inherited else "a thread of the parent"
    if wait.kind == "lock":
        summary = f"{trail.who} was forked while {name} held {wait.what}, and its copy stays locked"
        fix = f"{SPAWN}, or make a new lock in the child (`worker_init_fn`, `os.register_at_fork`)."
    else:
        summary = f"{trail.who} waits for {wait.what}, but the threads that would provide it did not survive the fork"
        fix = f"create the thread or pool in the child on first use, or {SPAWN}."
    held = [location(job, frame, "held here at the fork")] if frame else []
    seen = f"at the fork, {name} was at {short(frame)}" if frame else None
    evidence = [seen, "a fork copies locks and queues, but only the thread that called it"]
    finding = blame(job, "fork-unsafe", summary, [process], here[:1] + held + forked_at + here[1:], evidence, fix)
    return Reading(CERTAIN, finding, f"{name} (not in the child)")


def _was_started_before(trail: Trail) -> bool:
    """Whether the parent had a thread of the job's own, and the child has lost none of its own since."""
    process = trail.actor.process
    if process.fork is None:
        return True
    working = [
        t
        for t in process.fork.threads
        if users(t.stack)
        or find(t.stack, "concurrent/futures/thread.py")
        or find(t.stack, "multiprocessing/pool.py")
        or find(t.stack, "selectors.py")
    ]
    return bool(working) and not any(users(thread.stack) for thread in process.ended_threads)


def _holds_since_before_the_fork(trail: Trail) -> bool:
    stack = trail.actor.thread.stack
    launch = find(stack, "multiprocessing/popen_fork.py", "_launch")
    return launch is not None and any(hold.frame in stack[stack.index(launch) :] for hold in trail.actor.thread.holds)


def _holder_at_fork(trail: Trail) -> tuple[PastThread | None, Frame | None]:
    job, thread, fork = trail.job, trail.actor.thread, trail.actor.process.fork
    if not fork or not thread.stack:
        return None, None
    lock, target = thread.subject(Lock), job.source(thread.stack[0]).target
    for past in fork.threads:
        inside = next((f for f in past.stack if any(same_name(target, held) for held in job.source(f).within)), None)
        if inside or (lock and lock.owner is not None and lock.owner == past.ident):
            return past, inside or next(iter(users(past.stack)), None)
    return None, None


def _failure(process: Process) -> Error | None:
    """The latest exception that ended a thread or a task in it."""
    ended = {thread.name for thread in process.ended_threads}
    for error in reversed(process.errors):
        if error.kind in ("thread", "future") or (error.thread in ended and users(error.stack)):
            return error
    return None


def _dead_thread(trail: Trail) -> Reading | None:
    job, actor, wait = trail.job, trail.actor, trail.wait
    error = _failure(actor.process)
    if error is None and not trail.stuck:
        return None
    ended = next((thread for thread in reversed(actor.process.ended_threads) if users(thread.stack)), None)
    here = [each for stack in (*actor.thread.tasks, actor.thread.stack) for each in place(job, stack)]
    if error:
        name = past_name(error.thread) if error.kind != "future" else "a task"
        fate = f"{name} raised {error_text(error)}{at(error.stack)}"
        locations = place(job, error.stack, "raised here") + here + place(job, error.stack, depth=3)
    else:
        name = past_name(ended) if ended else "its other end"
        fate = f"{name} has ended" if ended else "no thread is left that could release it"
        locations = here + (
            place(job, ended.stack, "this thread ended") + place(job, ended.origin, "started here") if ended else []
        )
    nobody = "no living thread can release it" if trail.stuck and (error or ended) else None
    if wait.kind == "lock":
        fix = "take the lock in a `with` block, so that it is released on every path."
        summary = f"{trail.who} waits for {wait.what}, which was never released: {fate}"
        finding = blame(job, "orphaned-lock", summary, [actor.process], locations, [fate, nobody], fix)
    else:
        fix = (
            "have the other side signal its end in a `finally`, and pass its exception on, so that the waiter "
            "raises too."
        )
        summary = f"{trail.who} waits for {'its tasks' if actor.thread.tasks else wait.what}, but {fate}"
        finding = blame(job, "producer-gone", summary, [actor.process], locations, [fate, nobody], fix)
    weight = STRONG if error else WEAK if wait.possible_releasers and not ended else FAIR
    return Reading(weight, finding, f"{name} (gone)" if error or ended else "nobody")
