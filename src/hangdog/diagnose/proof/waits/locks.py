"""Reads waits on a futex: locks, queues, events, futures, joins, semaphores between processes, and native code."""

from collections.abc import Callable, Iterable

from ....libraries import cpython, library_top
from ....libraries.openmp import is_openmp
from ....model.base import Stack
from ....model.threads import Hold, Joined, Lock, Signal, SignalKind, Syscall
from ...job import Actor, JobIndex
from ..graph import Blocked, Wait
from ..releasers import WAKE, Need, Releasers, is_parked, post, touch

_RELEASED_BY: dict[SignalKind, tuple[str, ...]] = {
    "queue": ("put", "put_nowait", "get_nowait", "task_done"),
    "event": ("set",),
    "condition": ("notify", "notify_all"),
    "semaphore": ("release",),
    "barrier": ("abort", "reset"),
    "future": ("set_result", "set_exception", "cancel"),
    "pool result": (),
}
_SHARED = (
    (cpython.PROCESS_QUEUE, "a multiprocessing queue"),
    (cpython.PROCESS_LOCKS, "a multiprocessing event, condition or barrier"),
)


class LockWaits:
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self._job, self._releasers = job, releasers

    def read(self, actor: Actor) -> Wait | None:
        thread, call = actor.thread, actor.thread.syscall
        if thread.state == "R" or (call and call.kind != "futex"):
            return None
        if call and call.shared:
            return self._between_processes(actor, call)
        if call and is_openmp(call):
            return self._openmp(actor, call)
        return self._on_a_subject(actor) or self._from_stack(actor) or (self._native(actor) if call else None)

    def _on_a_subject(self, actor: Actor) -> Wait | None:
        job, thread = self._job, actor.thread
        if joined := [job.by_ident(actor.process, each.ident) for each in thread.subjects if isinstance(each, Joined)]:
            ended = "the thread has just ended" if None in joined else None
            return Blocked("join", "a thread to end", list(filter(None, joined)), may_move_because=ended)
        if signal := thread.subject(Signal):
            # The thread that runs a future is expected to settle it, but any other that has the future can.
            runner = job.by_ident(actor.process, signal.runner)
            wait = _signal(signal.kind, thread.stack)
            wait.owners = [runner] if runner else []
            return self._in_process(actor, wait, touch(signal.id, _RELEASED_BY[signal.kind]))
        lock = thread.subject(Lock)
        return self._lock(actor, lock) if lock and lock.locked else None

    def _in_process(self, actor: Actor, wait: Wait, need: Need) -> Wait:
        self._releasers.fill(wait, actor, actor.process, need)
        wait.possible_releasers = [each for each in wait.possible_releasers if each not in wait.owners]
        return wait

    def _lock(self, actor: Actor, lock: Lock) -> Wait:
        job = self._job
        wait = Blocked("lock", lock_name(job, actor.thread.stack))
        if lock.module:
            wait.what, wait.resource = f"the import of `{lock.module}`", "import"
        if lock.owner is not None:  # if its owner is gone, nobody may release it
            owner = job.by_ident(actor.process, lock.owner)
            unnamed = [each for each in job.actors(actor.process) if each.thread.ident is None]
            wait.owners = [owner] if owner else [each for each in unnamed if not each.thread.native]
            return wait
        wait.owners, certain = _holders(job.actors(actor.process), lambda hold: hold.id == lock.id)
        if not certain:
            return self._in_process(actor, wait, touch(lock.id, ("release",)))
        self._releasers.add_lock_breakers(wait, [actor.process], touch(lock.id))
        return wait

    def _between_processes(self, actor: Actor, call: Syscall) -> Wait:
        job, stack, key = self._job, actor.thread.stack, call.semaphore
        inside = library_top(stack)
        methods = tuple(frame for frame in inside if frame.function != "__enter__")
        composite = next((name for code, name in _SHARED if code.on(methods)), None)
        wait = Blocked("semaphore", composite) if composite else Blocked("lock", lock_name(job, stack[len(inside) :]))
        if not key:
            wait.may_move_because = "it waits in shared memory that any process could change"
            return wait
        sharing = [each for each in job.neighbours(actor.process) if each.semaphores is None or key in each.semaphores]
        threads = (each for process in sharing for each in job.actors(process))
        wait.owners, certain = _holders(threads, lambda hold: hold.semaphore == key)
        if certain:
            self._releasers.add_lock_breakers(wait, sharing, post(key))
            return wait
        for process in sharing:
            self._releasers.fill(wait, actor, process, post(key))
        self._releasers.add_latecomers(wait, actor, sharing)
        return wait

    def _openmp(self, actor: Actor, call: Syscall) -> Wait:
        pool = [each for each in self._job.active(actor.process) if each is not actor and not each.thread.stack]
        return Blocked("native", f"the OpenMP pool of {call.library}", possible_releasers=pool)

    def _from_stack(self, actor: Actor) -> Wait | None:
        """Return a wait on a lock, queue or join inferred from the thread's stack alone. Any thread may end it."""
        job, stack = self._job, actor.thread.stack
        if not stack:
            return None
        if stack[0] in cpython.CONDITION_WAIT:
            return self._in_process(actor, _signal(cpython.built_on_condition(stack), stack), WAKE)
        if cpython.THREAD_JOIN.on(stack[:2]):
            return self._in_process(actor, Blocked("join", "a thread to end"), WAKE)
        source = job.source(stack[0])
        takes_lock = source.target and (source.text.startswith("with ") or "acquire(" in source.text)
        if not takes_lock and stack[0].function not in ("acquire", "__enter__"):
            return None
        wait = self._in_process(actor, Blocked("lock", lock_name(job, stack)), WAKE)
        others = (each for each in job.actors(actor.process) if each is not actor)
        itself = [actor] if any(source.target in job.source(frame).within for frame in stack) else []
        wait.owners = [each for each in others if _seems_to_hold(job, each, stack)] or itself
        return wait

    def _native(self, actor: Actor) -> Wait:
        """Return the wait of a thread on a futex in native code, which only a thread of the same process can end."""
        wait = Blocked("native", "a lock or thread in native code")
        self._in_process(actor, wait, WAKE)
        # A library's own threads may release that library's locks, whatever their role.
        natives = [each for each in self._job.actors(actor.process) if each is not actor and not each.thread.stack]
        wait.possible_releasers = sorted(dict.fromkeys([*natives, *wait.possible_releasers]), key=_is_parked)
        return wait


def _holders(threads: Iterable[Actor], is_it: Callable[[Hold], bool]) -> tuple[list[Actor], bool]:
    """Return the threads that hold a lock for which `is_it` is true, and whether that is certain or only a guess."""
    found = [(each, hold.guessed) for each in threads for hold in each.thread.holds if is_it(hold)]
    certain = [each for each, guessed in found if not guessed]
    return list(dict.fromkeys(certain or [each for each, _ in found])), bool(certain)


def _is_parked(node: object) -> bool:
    return isinstance(node, Actor) and is_parked(node)


def lock_name(job: JobIndex, stack: Stack) -> str:
    if cpython.LOGGING.on(stack[:1]):
        return "a logging lock"
    target = job.source(stack[0]).target if stack and not library_top(stack) else None
    return f"lock `{target}`" if target else "a lock"


def _signal(kind: SignalKind, stack: Stack) -> Wait:
    what = f"{'an' if kind == 'event' else 'a'} {kind}"
    if kind == "queue":
        method = frame.function if (frame := cpython.QUEUE.on(stack[:2])) else "get"
        what = {"put": "room in a queue", "join": "a queue's tasks to be done"}.get(method, "an item from a queue")
    return Blocked("signal", what, resource=kind)


def _seems_to_hold(job: JobIndex, holder: Actor, waiting: Stack) -> bool:
    if waiting[0] in cpython.LOGGING:
        return cpython.LOGGING_EMIT.on(holder.thread.stack) is not None
    target = job.source(waiting[0]).target
    return any(same_name(target, held) for frame in holder.thread.stack for held in job.source(frame).within)


def same_name(first: str | None, second: str) -> bool:
    """Return whether two expressions probably name one lock, as `self.lock` and `stats.lock` do."""
    return first is not None and _last_name(first) == _last_name(second)


def _last_name(expression: str) -> str:
    return expression.partition("(")[0].rpartition(".")[2] or expression
