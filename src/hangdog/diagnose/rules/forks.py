"""Finds a forked child that waits for a thread which exists only in its parent."""

from ...libraries import cpython, native, users
from ...libraries.openmp import is_openmp
from ...model.base import Frame
from ...model.threads import Lock, PastThread
from ..job import is_forked
from ..proof.releasers import is_parked
from ..proof.waits.locks import same_name
from ..wording import inside
from ..wording.names import at, location, past_name, place
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule
from .threads import thread_failure
from .workers import is_between_processes

_SPAWN = 'start the child with `spawn` or `forkserver` (`multiprocessing_context="spawn"` for a DataLoader)'


def _in_openmp(path: WaitPath) -> bool:
    call = path.actor.thread.syscall
    return bool(call and is_openmp(call))


def _is_stranded(path: WaitPath) -> bool:
    """Return whether a chain of waits ends in a forked child, at a thread that no thread of that child can wake."""
    wait, process = path.wait, path.actor.process
    if not is_forked(process) or is_between_processes(path) or thread_failure(process):
        return False
    if any(owner is not path.actor for owner in wait.owners):
        return False
    for_good = not wait.may_move_because or wait.kind == "lock"
    return _in_openmp(path) or (for_good and (path.stuck or not wait.possible_releasers))


def _seems_stranded(path: WaitPath) -> bool:
    """Return whether a forked child stays in a library's wait that only threads which it lacks would end.

    Unlike a proof, this allows a wait that polls or spins, a call that keeps the GIL, and other threads that move.
    """
    job, actor, wait, process = path.job, path.actor, path.wait, path.actor.process
    earlier, entered = job.earlier(actor), inside.packages(actor)
    if not (process.fork and earlier and earlier.thread.stack == path.stack) or path.guesses or wait.owners:
        return False
    if is_between_processes(path) or thread_failure(process):
        return False
    others = [each for each in job.active(process) if each is not actor]
    if any(not is_parked(each) if each.thread.native else set(entered) & set(inside.packages(each)) for each in others):
        return False
    if wait.kind == "signal":
        return bool(entered) and not wait.possible_releasers and _dates_from_the_fork(path)
    polls = wait.kind == "unknown" and any(each in native.AFTER_A_FORK for each in entered)
    is_native = wait.kind == "native" or polls or native.spins(actor.thread.native_stack)
    return is_native and bool(process.fork.native_threads or process.fork.threads)


def _seems_stranded_in_dump(path: WaitPath) -> bool:
    """Return whether a stack dump shows a forked child that waits for another thread, though it has only one."""
    job, wait, process, stack = path.job, path.wait, path.actor.process, path.stack
    if wait.kind not in ("signal", "native") or not path.alone_in_dump or not is_forked(process) or process.errors:
        return False
    earlier, parent = job.earlier(path.actor), job.parent(process)
    shared = cpython.PROCESS_QUEUE.on(stack[:2]) or cpython.PROCESS_LOCKS.on(stack[:2])
    left_behind = parent and any(each.thread.stack for each in job.active(parent) if not each.is_main)
    only_sleeps = wait.resource == "event" and not left_behind
    # A dump lists no native threads, so such a wait counts only where it holds up another process.
    harmless = wait.kind == "native" and len(path.actors) == 1
    return not (shared or only_sleeps or harmless or (earlier and earlier.thread.stack != stack))


@PathRule
def lost_in_fork(path: WaitPath) -> PathEnd | None:
    """Find a forked child that waits for a native pool, a lock or a thread that only its parent has."""
    job, wait, process = path.job, path.wait, path.actor.process
    is_firm = wait.kind in ("native", "lock", "signal", "join") and _is_stranded(path) and _dates_from_the_fork(path)
    if not (is_firm or _seems_stranded(path) or _seems_stranded_in_dump(path)):
        return None
    holder, frame = _holder_at_fork(path)
    name = past_name(holder) if holder else "the parent" if wait.owners else "a thread of the parent"
    why = "a fork copies locks, queues and pools, but only the thread that called it"
    entered, is_native = inside.packages(path.actor), wait.kind not in ("lock", "signal", "join")
    library = inside.release(path.actor, entered[-1]) if entered else "a native library"
    if wait.kind == "native" and _in_openmp(path):
        summary = f"{path.who} was forked and waits for {wait.what}, whose threads exist only in the parent"
        fix = f"{_SPAWN}, or keep the pool from starting before the fork (`OMP_NUM_THREADS=1`)."
    elif is_native and holder:
        summary = (
            f"{path.who} was forked while {name} was in the same call, and waits for a native lock{at(path.stack)}"
        )
        fix = f"{_SPAWN}, or let that thread leave the call before the fork."
    elif is_native:
        summary = f"{path.who} was forked and waits in {library} for a thread or a lock that only the parent has"
        known = next(filter(None, map(native.AFTER_A_FORK.get, reversed(entered))), None)
        fix = f"{known or 'open or first use that library in the child and not before the fork'}, or {_SPAWN}."
    elif wait.kind == "lock":
        summary = f"{path.who} was forked while {name} held {wait.what}, and its copy stays locked"
        fix = f"{_SPAWN}, or make a new lock in the child (`worker_init_fn`, `os.register_at_fork`)."
        fix = f"{_SPAWN}, or keep other threads out of {library} while the job forks." if entered else fix
    else:
        summary = f"{path.who} waits for {wait.what}, but the threads that would provide it did not survive the fork"
        what = f"that object of {entered[0]}" if entered else "the thread or pool"
        fix = f"create {what} in the child on first use, or {_SPAWN}."
    if inside.finalizer(path.actor):
        what = f"an object of {entered[-1]}" if entered else "an object"
        fix = f"the child finalizes {what} that it inherited: drop it and call `gc.collect()` before the fork, "
        fix += f"or {_SPAWN}."
    here, held = path.here(depth=2), [location(job, frame, "held here at the fork")] if frame else []
    # In native code, the caller says more than the fork does of which library it is.
    first = here if is_native and not holder else here[:1]
    locations = first + held + place(job, process.origin, "forked here") + here
    evidence = [why, None if is_firm else "no thread was seen in the child that could release it"]
    found = blame(job, "fork-unsafe", summary, [process], locations, evidence, fix)
    return PathEnd(Tier.DEAD_END if is_firm else Tier.LIKELY, found, name, fate="the fork left behind")


def _dates_from_the_fork(path: WaitPath) -> bool:
    """Return whether a fork explains a child's wait: the parent then held the lock, or had a thread to end the wait."""
    process, stack = path.actor.process, path.stack
    if path.wait.owners:  # the waiter itself, which is the fork's doing only if it took the lock in the parent
        launch = cpython.FORK.on(stack)
        return launch is not None and any(h.frame in stack[stack.index(launch) :] for h in path.actor.thread.holds)
    if process.fork is None:
        return True
    if path.wait.kind == "native":
        return bool(process.fork.native_threads or process.fork.threads)
    if path.wait.kind == "lock":
        return bool(process.fork.threads)
    providers = (cpython.THREAD_POOL, cpython.PROCESS_POOL, cpython.SELECTORS)
    had_one = any(users(each.stack) or any(code.on(each.stack) for code in providers) for each in process.fork.threads)
    return had_one and not any(users(thread.stack) for thread in process.ended_threads)


def _holder_at_fork(path: WaitPath) -> tuple[PastThread | None, Frame | None]:
    job, thread, fork = path.job, path.actor.thread, path.actor.process.fork
    if not fork or not thread.stack:
        return None, None
    if path.wait.kind not in ("lock", "signal", "join"):
        called = (thread.stack[0].file, thread.stack[0].function)
        same = next((past for past in fork.threads if [(f.file, f.function) for f in past.stack[:1]] == [called]), None)
        return same, next(iter(users(same.stack)), None) if same else None
    lock, target = thread.subject(Lock), job.source(thread.stack[0]).target
    for past in fork.threads:
        held_at = next((f for f in past.stack if any(same_name(target, held) for held in job.source(f).within)), None)
        if held_at or (lock and lock.owner is not None and lock.owner == past.ident):
            return past, held_at or next(iter(users(past.stack)), None)
    return None, None
