"""Finds threads, tasks and processes that wait for each other, and locks that nobody will release."""

from ...libraries import cpython, is_users, library_top, ray, users
from ...model.base import Stack
from ...model.causes import Cause
from ...model.report import Link, Location
from ...model.threads import Lock
from ..job import Actor, JobIndex
from ..proof.graph import Graph, Kind, Node, Wait
from ..proof.waits.children import awaits_a_task
from ..wording import inside
from ..wording.names import at, location, place, thread_name
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule, only_serves

LONGEST_CYCLE = 64

_FULL_PIPE_FIX = (
    "read what the other side writes before you wait for it: empty a queue before `join()`, use `communicate()`, or "
    "send output that nobody reads to a file or `DEVNULL`."
)
_FORK_HOOK_FIX = (
    "do not fork while other threads use these locks: start workers with `spawn` or `forkserver` "
    '(`multiprocessing_context="spawn"` for a DataLoader), or once only, with `persistent_workers=True`.'
)
_OUTLIVED_FIX = (
    "let TERM end the pool's workers, which inherit the parent's handler for it: pass an `initializer` that calls "
    "`signal.signal(signal.SIGTERM, signal.SIG_DFL)`."
)
_FINALIZER_FIX = (
    "take no lock and wait for nothing in a finalizer, since it can run while that lock is held: close the object "
    "yourself, or have the finalizer only put the work on a `queue.SimpleQueue`."
)
_HANDLER_FIX = (
    "take no lock in a signal handler, since it can run while that lock is held: only set a flag there, and do the "
    "work in the loop."
)
_SEMAPHORE_FIX = "release the semaphore on every path, also where an item is skipped or raises: use a `finally`."
_IMPORT_FIX = (
    "do not wait for threads or pools while a module is being imported: move that work out of the module's top level, "
    "into a function that is called after the import."
)


@PathRule
def cycle(path: WaitPath) -> PathEnd | None:
    """Return a finding if the chain's last thread is in a deadlock cycle. It ranks higher if all holders are known."""
    job, graph = path.job, path.context.graph
    if path.wait.kind in ("collective", "p2p", "loader"):
        return None
    firm = _way_back(graph, path.actor, guessing=False)
    if not (onward := firm or (_way_back(graph, path.actor, guessing=True) if path.stuck else ())):
        return None
    waits = {member: graph.waits[member] for member in (path.actor, *onward)}
    if all(map(awaits_a_task, waits)):
        return None  # Idle workers share their queue's pipe and lock, so they seem to wait for each other.
    if not firm and any(wait.kind == "lock" and not wait.owners for wait in waits.values()):
        return None  # Nothing shows that a thread in the cycle has that lock. It may never have been released.
    has_lock = any(wait.kind in ("lock", "file-lock") for wait in waits.values())
    is_exclusive = has_lock or (bool(firm) and all(wait.kind == "task" for wait in waits.values()))
    if not is_exclusive and (not path.stuck or (not firm and any(only_serves(path, each) for each in waits))):
        return None
    cause, summary, fix = _shape(job, waits, has_lock)
    if not firm and all(wait.kind == "native" for wait in waits.values()):
        summary = f"{path.who} waits{at(path.stack)}{inside.within(path.actor)}, and so do all that could wake it"
        fix = inside.next_step(path.actor)
    if cause == "blocked-io":
        tier = Tier.FAULT if firm else Tier.LIKELY
    else:
        tier = Tier.POSSIBLE if not firm else Tier.DEAD_END if is_exclusive else Tier.LIKELY
    evidence = _holdings(job, waits) or [
        f"{thread_name(job, each)} waits for {wait.what}{at(each.thread.stack)}" for each, wait in waits.items()
    ]
    processes = list({id(member.process): member.process for member in waits}.values())
    return PathEnd(tier, blame(job, cause, summary, processes, _lines(job, list(waits)), evidence, fix), cycle=onward)


def _shape(job: JobIndex, waits: dict[Actor, Wait], has_lock: bool) -> tuple[Cause, str, str]:
    """Return the cause, summary and fix for a cycle of waits."""
    names = [thread_name(job, member) for member in waits]
    writers = [name for name, wait in zip(names, waits.values(), strict=True) if wait.resource == "room"]
    if writers and not has_lock:
        summary = f"{writers[0]} is blocked writing to a full pipe, whose reader is waiting for it"
        return "blocked-io", summary, _FULL_PIPE_FIX
    if [wait.kind for wait in waits.values()] == ["task"]:
        summary = f"{names[0]} waits for a call to itself, which cannot begin before the present one ends"
        return "lock-cycle", summary, ray.CYCLE_FIX
    if len(names) == 1:
        ((member, wait),) = waits.items()
        summary = f"{names[0]} waits for {wait.what}, which it holds itself"
        is_own_lock = wait.kind == "lock" and not inside.packages(member) and not library_top(member.thread.stack)
        fix = f"release it before the inner call{', or make it an `RLock`' if is_own_lock else ''}."
        return "lock-cycle", summary, _for_an_interruption(waits) or fix
    summary = f"{', '.join(names[:-1])} and {names[-1]} wait for each other"
    if has_lock and (interrupted := _for_an_interruption(waits)):
        return "lock-cycle", summary, interrupted
    if forking := next((each for each in waits if cpython.is_in_fork_hook(each.thread.stack)), None):
        return "lock-cycle", f"{summary}, while a fork hook takes locks{at(forking.thread.stack)}", _FORK_HOOK_FIX
    if any(wait.resource == "import" for wait in waits.values()):
        return "lock-cycle", summary, _IMPORT_FIX
    if any(wait.resource == "semaphore" for wait in waits.values()):
        return "lock-cycle", summary, _SEMAPHORE_FIX
    if any(cpython.POOL_TERMINATE.on(each.thread.stack) and wait.kind == "child" for each, wait in waits.items()):
        return "lock-cycle", f"{summary}: a worker has outlived its pool's `terminate()`", _OUTLIVED_FIX
    return "lock-cycle", summary, _joined_too_soon(job, waits) or _fix({wait.kind for wait in waits.values()})


def _for_an_interruption(waits: dict[Actor, Wait]) -> str | None:
    """Return advice for a deadlock in which a finalizer or a signal handler waits, or None for any other."""
    if any(map(inside.finalizer, waits)):
        return _FINALIZER_FIX
    return _HANDLER_FIX if any(each.thread.in_handler for each in waits) else None


def _joined_too_soon(job: JobIndex, waits: dict[Actor, Wait]) -> str | None:
    """Return advice for a deadlock in which one thread joins another that waits for it, or None for any other."""
    awaited = [each for each, wait in waits.items() if wait.kind in ("signal", "semaphore", "pipe")]
    if len(waits) != 2 or len(awaited) != 1 or not any(wait.kind in ("join", "child") for wait in waits.values()):
        return None
    name, what = thread_name(job, awaited[0]), waits[awaited[0]].what
    how = "empty its queue" if what.startswith("room") else "send it an end marker, or close what it reads from"
    return f"wake {name} before joining it, since it waits for {what}: {how}."


def _holdings(job: JobIndex, waits: dict[Actor, Wait]) -> list[str]:
    """Return a sentence for each lock in a cycle, saying which thread holds it."""
    told = []
    for waiter, wait in waits.items():
        for holder in (each for each in waits if each in wait.owners and wait.kind in ("lock", "file-lock")):
            lock = waiter.thread.subject(Lock)
            hold = next((each for each in holder.thread.holds if lock and each.id == lock.id), None)
            verb = "seems to hold" if hold and hold.guessed else "holds"
            what = f"is running {wait.what}" if wait.resource == "import" else f"{verb} {wait.what}"
            told.append(f"{thread_name(job, holder)} {what}" + (f" in `{hold.frame.function}`" if hold else ""))
    return told


def _lines(job: JobIndex, members: list[Actor]) -> list[Location]:
    stacks = [stack for member in members for stack in (*member.thread.tasks, member.thread.stack)]
    holds = [hold.frame for member in members for hold in member.thread.holds if is_users(hold.frame.file)]
    importers = {lock.owner for each in members if (lock := each.thread.subject(Lock)) and lock.module}
    threads = (member.thread for member in members)
    # In a fork hook or a module's top level, the line that forked or imported matters as much.
    entered = [each.stack for each in threads if cpython.is_in_fork_hook(each.stack) or each.ident in importers]
    return [
        *(each for stack in stacks for each in place(job, stack)),
        *(each for stack in entered for each in place(job, stack, depth=2)[1:]),
        *(location(job, frame, "holds a lock here") for frame in holds),
        *(each for m in members[1:] for each in place(job, m.thread.origin or m.process.origin, "started here")),
    ]


def _fix(kinds: set[Kind]) -> str:
    if kinds == {"task"}:
        return ray.CYCLE_FIX
    if kinds & {"collective", "p2p"} and kinds & {"lock", "file-lock"}:
        return "release the lock before the collective: the other ranks need it in order to get there."
    if kinds & {"collective", "p2p"}:
        return "let every rank reach the collective before it waits for anything that comes only after it."
    if kinds <= {"lock", "file-lock"}:
        return "take these locks in one order everywhere, or release the first before taking the second."
    if kinds & {"lock", "file-lock"}:
        return "do not hold the lock while waiting for a thread or process that needs it."
    return "break the circle: one side must send, finish or make room before it waits for the other."


def _way_back(graph: Graph, start: Actor, guessing: bool) -> tuple[Actor, ...]:
    """Return the threads on the shortest chain of waits from a thread back to itself, ending with that thread."""
    paths: list[tuple[Node, tuple[Actor, ...]]] = [(start, ())]
    seen: set[Node] = set()
    for node, path in paths:
        wait = graph.waits[node]
        for target in (*wait.owners, *wait.possible_releasers) if guessing else wait.owners:
            if target is start:
                return (*path, start)
            if target not in seen and len(seen) < LONGEST_CYCLE:
                seen.add(target)
                paths.append((target, (*path, target) if isinstance(target, Actor) else path))
    return ()


@PathRule
def helper_locked_out(path: WaitPath) -> PathEnd | None:
    """Find a thread that polls while it holds a lock, and that has started another thread which waits for the lock.

    The wait-for graph has no edge for polling, so this deadlock is never proved.
    """
    job, holder = path.job, path.actor
    if path.stuck or path.guesses or path.wait.kind in ("lock", "stopped", "input"):
        return None
    for helper in (each for each in job.actors(holder.process) if each.thread.subject(Lock) and each is not holder):
        wait = path.context.graph.wait_of(helper)
        if holder in wait.owners and not wait.may_move_because and _is_its_helper(path, helper):
            name, imports = thread_name(job, helper), wait.resource == "import"
            summary = f"{path.who} keeps polling{at(path.stack)}, and keeps {name} waiting for {wait.what}"
            held = "is running that import" if imports else "holds that lock"
            why = f"{path.who} {held}, and started the thread meanwhile"
            lines = path.here(depth=2) + place(job, helper.thread.stack, "waits here")
            fix = _IMPORT_FIX if imports else _fix({"lock", "signal"})
            found = blame(job, "lock-cycle", summary, [holder.process], lines, [why], fix)
            found.chain = [Link(path.who, name, "polling"), Link(name, path.who, wait.what, "cycle")]
            return PathEnd(Tier.FAULT, found)
    return None


def _is_its_helper(path: WaitPath, helper: Actor) -> bool:
    """Return whether `helper` was started by a call or a `with` block that the polling thread is still in."""
    job, started = path.job, next(iter(users(helper.thread.origin)), None)
    if started is None or (path.wait.kind == "running" and not library_top(path.stack)):
        return False
    same_function = [each for each in path.stack if (each.file, each.function) == (started.file, started.function)]
    in_block = any(set(job.source(started).within) & set(job.source(each).within) for each in same_function)
    imports = (helper.thread.subject(Lock) or Lock(0)).module and started.function == "<module>" and same_function
    return started in path.stack or in_block or bool(imports)


@PathRule
def asyncio_lock(path: WaitPath) -> PathEnd | None:
    """Find an asyncio loop that can never wake, because its tasks wait for asyncio's own locks."""
    job, tasks = path.job, path.actor.thread.tasks

    def holds(task: Stack) -> bool:
        return any(job.source(frame).within for frame in users(task))

    locking = sorted((task for task in tasks if cpython.ASYNCIO_LOCK.on(task[:1])), key=holds, reverse=True)
    if not path.stuck or path.wait.owners or not locking or any(holds(each) for each in tasks if each not in locking):
        return None
    summary = f"a task of {path.who} waits for an asyncio lock{at(locking[0])}"
    cause: Cause
    if holds(locking[0]):
        cause, summary = "lock-cycle", f"{summary} while it holds one"
        why = "it is inside another `async with`, and no task can run"
        fix = "take locks in the same order in every task, and never twice: an asyncio lock is not re-entrant."
    else:
        cause, summary = "orphaned-lock", f"{summary}, which was never released"
        why = "no task is inside an `async with`, and none can run"
        fix = "take the lock with `async with`, so that it is released when its task raises or is cancelled."
    locations = [each for task in (*locking, *tasks) for each in place(job, task)]
    return PathEnd(Tier.FAULT, blame(job, cause, summary, [path.actor.process], locations, [why], fix))
