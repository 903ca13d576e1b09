"""Waits on a futex: locks, queues, events, futures, joins, semaphores between processes, and native code."""

import re

from ....libraries import library_top
from ....model.base import Stack
from ....model.threads import Joined, Lock, Signal, SignalKind
from ...frames import find, is_in
from ...job import Actor, JobIndex
from ..graph import Wait
from ..releasers import able, is_parked, subject

OPENMP = re.compile(r"lib(gomp|i?omp)")

_SIGNALS: dict[str, SignalKind] = {
    "queue.py": "queue",
    "concurrent/futures/_base.py": "future",
    "multiprocessing/pool.py": "pool result",
}
_SHARED = (
    ("multiprocessing/queues.py", "a multiprocessing queue"),
    ("multiprocessing/synchronize.py", "a multiprocessing event, condition or barrier"),
)


def read(job: JobIndex, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    if thread.state == "R" or (call and call.kind != "futex"):
        return None
    if call and call.shared:
        return _between_processes(job, actor)
    if call and OPENMP.match(call.library or ""):
        pool = [each for each in job.active(actor.process) if each is not actor and not each.thread.stack]
        return Wait("native", f"the OpenMP pool of {call.library}", possible_releasers=pool)
    if joined := [each for each in thread.subjects if isinstance(each, Joined)]:
        return _join(job, actor, joined)
    if signal := subject(thread, Signal):
        runner = job.by_ident(actor.process, signal.runner)
        what = _signal_name(signal.kind, thread.stack)
        wait = Wait("signal", what, [runner] if runner else [], resource=signal.kind)
        return wait if runner else _in_process(job, actor, wait, signal.id)
    if (lock := subject(thread, Lock)) and lock.locked:
        return _lock(job, actor, lock)
    return _from_stack(job, actor) or (_native(job, actor) if call else None)


def lock_name(job: JobIndex, stack: Stack) -> str:
    if find(stack[:1], "logging/__init__.py"):
        return "a logging lock"
    target = job.source(stack[0]).target if stack and not library_top(stack) else None
    return f"lock `{target}`" if target else "a lock"


def _signal_name(kind: str, stack: Stack) -> str:
    if kind == "queue":
        function = next((frame.function for frame in stack[:2] if is_in(frame, "queue.py")), "get")
        return {"put": "room in a queue", "join": "a queue's tasks to be done"}.get(function, "an item from a queue")
    return f"{'an' if kind == 'event' else 'a'} {kind}"


def _in_process(job: JobIndex, actor: Actor, wait: Wait, target: int | None) -> Wait:
    found, wait.assumption = able(job, actor.process, lambda reach: target is None or target in reach.objects)
    wait.possible_releasers = [each for each in found if each is not actor]
    return wait


def _join(job: JobIndex, actor: Actor, joined: list[Joined]) -> Wait:
    threads = [job.by_ident(actor.process, each.ident) for each in joined]
    ended = "the thread has just ended" if None in threads else None
    return Wait("join", "a thread to end", [each for each in threads if each], may_move_because=ended)


def _lock(job: JobIndex, actor: Actor, lock: Lock) -> Wait:
    wait = Wait("lock", lock_name(job, actor.thread.stack))
    if lock.owner is not None:  # an RLock: if its owner is gone, nobody may release it
        wait.owners = [owner] if (owner := job.by_ident(actor.process, lock.owner)) else []
        return wait
    wait.owners = [each for each in job.actors(actor.process) if any(hold.id == lock.id for hold in each.thread.holds)]
    return wait if wait.owners else _in_process(job, actor, wait, lock.id)


def _between_processes(job: JobIndex, actor: Actor) -> Wait:
    stack, key = actor.thread.stack, actor.thread.syscall and actor.thread.syscall.semaphore
    inside = library_top(stack)
    composite = next(
        (name for file, name in _SHARED if any(is_in(f, file) and f.function != "__enter__" for f in inside)), None
    )
    wait = Wait("semaphore", composite) if composite else Wait("lock", lock_name(job, stack[len(inside) :]))
    if not key:
        wait.may_move_because = "it waits in shared memory that any process could change"
        return wait
    sharing = [process for process in job.neighbours(actor.process) if key in process.semaphores]
    wait.owners = [
        each
        for process in sharing
        for each in job.actors(process)
        if any(h.semaphore == key for h in each.thread.holds)
    ]
    if not wait.owners:
        results = [able(job, process, lambda reach: key in reach.semaphores) for process in sharing]
        wait.possible_releasers = [each for found, _ in results for each in found if each is not actor]
        wait.assumption = next((assumption for _, assumption in results if assumption), None)
    if any(process.descriptors is None for process in job.neighbours(actor.process)):
        wait.may_move_because = "a process that we cannot read may share it"
    return wait


def _from_stack(job: JobIndex, actor: Actor) -> Wait | None:
    """Without a probe the object is unknown, so any thread might release it; the source suggests which."""
    stack = actor.thread.stack
    if not stack:
        return None
    if is_in(stack[0], "threading.py", "wait"):
        kind: SignalKind = next((kind for file, kind in _SIGNALS.items() if find(stack[:4], file)), "event")
        return _in_process(job, actor, Wait("signal", _signal_name(kind, stack), resource=kind), None)
    if find(stack[:2], "threading.py", "join", "_shutdown"):
        return _in_process(job, actor, Wait("join", "a thread to end"), None)
    source = job.source(stack[0])
    takes_lock = source.target and (source.text.startswith("with ") or "acquire(" in source.text)
    if not takes_lock and stack[0].function not in ("acquire", "__enter__"):
        return None
    wait = _in_process(job, actor, Wait("lock", lock_name(job, stack)), None)
    wait.owners = [each for each in job.actors(actor.process) if each is not actor and _seems_to_hold(job, each, stack)]
    return wait


def _seems_to_hold(job: JobIndex, holder: Actor, waiting: Stack) -> bool:
    if is_in(waiting[0], "logging/__init__.py"):
        return find(holder.thread.stack, "logging/__init__.py", "emit") is not None
    target = job.source(waiting[0]).target
    return any(same_name(target, held) for frame in holder.thread.stack for held in job.source(frame).within)


def same_name(first: str | None, second: str) -> bool:
    """`self.lock` in one method and `stats.lock` in another are likely one lock."""
    return first is not None and first.rpartition(".")[2] == second.rpartition(".")[2]


def _native(job: JobIndex, actor: Actor) -> Wait:
    """Private memory: only a thread of this process can wake it, whatever the code is."""
    call = actor.thread.syscall
    threads = [each for each in job.actors(actor.process) if each is not actor and not each.thread.stack]
    threads += [each for each in job.active(actor.process) if each is not actor and each.thread.stack]
    threads.sort(key=is_parked)
    unknown = "its futex may be shared" if call is None or call.shared is None else None
    return Wait("native", "a lock or thread in native code", possible_releasers=threads, may_move_because=unknown)
