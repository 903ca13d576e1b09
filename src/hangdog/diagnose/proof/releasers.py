"""Guesses whether a thread could release a wait, from its role and from what a search found in its reach.

These guesses serve the search for a cause and the verdict of likely hung, and never a proof. Unknown counts as yes,
and is the answer unless something speaks for no. The readers of waits never drop a thread themselves: they say what
would end the wait, as a `Need`, and `fill` adds the threads that could do that.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from ...libraries import is_in_tracker
from ...libraries.base import Role
from ...model.processes import Process
from ...model.threads import Reach
from ..job import Actor, JobIndex
from .assumptions import Gap
from .graph import Blocked, Wait

MOST_THREADS = 64  # in a process with more, judging each side thread against every other would take too long


class Could(Enum):
    """The answer to whether a thread could take an action, such as releasing a lock or killing a process."""

    YES = auto()
    UNKNOWN = auto()
    NOT_SEARCHED = auto()  # probably not, but the search that would tell has not been made
    NO = auto()


@dataclass(frozen=True)
class Need:
    """An action that would unblock a waiting thread, such as `put` on a given queue, and how to tell who can do it."""

    shows_in: Callable[[Reach], bool]
    methods: Collection[str] = ()  # a call of one of these may do it, on an object that the search did not meet
    any_code: bool = False  # any native call might do it, so no search can say no


COMMUNICATE = Need(lambda reach: reach.communicates)
INTERRUPT = Need(lambda reach: reach.interrupts)
OBTAIN = Need(lambda reach: reach.opens)  # a pipe or a semaphore that its process does not have yet
# For an object that was not identified. Only signal handlers are searched for it, and then any object may be the one.
WAKE = Need(lambda handlers: handlers.guessed and bool(handlers.objects), any_code=True)


def touch(target: int, methods: Collection[str] = ()) -> Need:
    """Return the condition for waking a waiter: a thread refers to the object with id `target`, or calls `methods`."""
    return Need(lambda reach: target in reach.objects, methods)


def post(semaphore: str) -> Need:
    """Return the condition for waking a waiter on a semaphore between processes: a thread can release it."""
    return Need(lambda reach: semaphore in reach.semaphores, ("release", "set", "notify", "notify_all"))


def use(descriptor: int) -> Need:
    """Return the condition for waking a waiter on a file descriptor: a thread can read, write or close it."""
    return Need(lambda reach: reach.raw_io or descriptor in reach.fds, ("send", "sendall", "send_bytes", "shutdown"))


def is_parked(actor: Actor) -> bool:
    """Return whether a native thread sleeps until another thread of its process wakes it, as in an idle pool."""
    call = actor.thread.syscall
    return actor.thread.native and call is not None and (call.kind, call.timed, call.shared) == ("futex", False, False)


class Releasers:
    """Works out which other threads could unblock a waiting thread, and adds them to the wait-for graph."""

    def __init__(self, job: JobIndex, two_looks: bool) -> None:
        self._job = job
        self._two_looks = two_looks
        self._any_thread: dict[int, Wait] = {}

    def could(self, actor: Actor, need: Need) -> Could:
        """Return whether a thread, if it runs, could take the action `need`, such as releasing a given lock."""
        if answer := _by_role(actor, need):
            return answer
        thread, process = actor.thread, actor.process
        if need is INTERRUPT and (self._may_have_children(actor) or _may_hold_a_terminal(process)):
            return Could.UNKNOWN  # just by ending, or by closing a file
        if thread.native:
            return self._of_native(actor, need)
        runs_the_program = (actor.is_main or actor.is_first) and not process.multiprocessing
        if need.any_code or (runs_the_program and need is not INTERRUPT):
            return Could.UNKNOWN
        if need is COMMUNICATE and any(thread.ident in each.issuers for each in process.memberships):
            return Could.YES
        own = _by_search(thread.reach, need)
        return _by_callback(process, need) if own is Could.NO else own

    def could_a_trainer_interrupt(self, main: Actor) -> Could:
        """Return whether the code of a rank's or loader worker's main thread could signal or kill a process."""
        if main.thread.reach is None:
            return Could.NOT_SEARCHED if main.process.probe == "answered" and main.role is None else Could.NO
        return Could.NO if main.thread.reach.nearby_complete and not main.thread.reach.interrupts else Could.UNKNOWN

    def fill(self, wait: Wait, waiter: Actor | None, process: Process, need: Need) -> None:
        """List in `wait` the threads of `process` that could end it, and note if a signal handler there could."""
        if process.exit:
            return
        if waiter and not waiter.is_main and len(process.threads) > MOST_THREADS:
            wait.possible_releasers = [*wait.possible_releasers, self._any_thread_of(process)]
        else:
            self.add(wait, (each for each in self._job.actors(process) if each is not waiter), need)
        if process.probe == "absent" and not self._job.main(process).thread.stack:
            return  # another program's handler runs on its main thread, which has just been added
        if waiter and waiter.thread.native:
            return  # a handler is Python, and has no hold on what native threads wait for
        if process.handlers is None or not process.handlers.complete:
            wait.note_gap(Gap.SIGNALS)
        elif need.shows_in(process.handlers):
            wait.may_move_because = "one of its signal handlers could release it"

    def add(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        """List as possible releasers of `wait` those of `actors` that might take the action `need`."""
        answers = [(actor, self.could(actor, need)) for actor in actors]
        if able := [actor for actor, answer in answers if answer in (Could.YES, Could.UNKNOWN)]:
            wait.possible_releasers = [*wait.possible_releasers, *able]
        for actor, answer in answers:
            if answer is Could.NOT_SEARCHED:
                wait.note_gap(Gap.NOT_SEARCHED, actor)

    def add_latecomers(self, wait: Wait, waiter: Actor, holders: Iterable[Process]) -> None:
        """List in `wait` the threads of the rank's other processes that may yet open its pipe or semaphore."""
        job, process = self._job, waiter.process
        known, rank = set(map(id, (process, *holders, *job.ancestors(process)))), job.rank_of(process)
        for other in job.neighbours(process):
            if id(other) not in known and other.rank is None and job.rank_of(other) == rank:
                self.add(wait, job.actors(other), OBTAIN)

    def add_lock_breakers(self, wait: Wait, processes: Iterable[Process], need: Need) -> None:
        """List in the wait for a held lock the threads that refer to that lock and call `release()` explicitly."""
        actors = (each for process in processes for each in self._job.actors(process))
        self.add_if_seen(wait, (each for each in actors if each.thread.reach and each.thread.reach.unlocks), need)

    def add_if_seen(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        """List in `wait` only those of `actors` whose variables and code show that they can do `need`."""
        known = {*wait.owners, *wait.possible_releasers}
        seen = (each for each in actors if each.thread.reach and need.shows_in(each.thread.reach))
        wait.possible_releasers = [*wait.possible_releasers, *(each for each in seen if each not in known)]

    def trackers_called(self, waiter: Actor, wait: Wait) -> list[Actor]:
        """Return the threads of experiment trackers, if the waiter has called into a tracker, say to flush it."""
        if not is_in_tracker(waiter.thread.stack):
            return []
        processes = [waiter.process] if wait.kind in ("signal", "join") else self._job.neighbours(waiter.process)
        threads = (each for process in processes for each in self._job.actors(process))
        return [each for each in threads if each is not waiter and is_in_tracker(each.thread.stack)]

    def _any_thread_of(self, process: Process) -> Wait:
        """Return a shared wait-for graph node that can proceed if any active thread of this process can."""
        if id(process) not in self._any_thread:
            threads = [each for each in self._job.active(process) if not is_parked(each)]
            self._any_thread[id(process)] = Blocked("signal", "any thread", possible_releasers=threads)
        return self._any_thread[id(process)]

    def _may_have_children(self, actor: Actor) -> bool:
        """Return whether a non-main thread may have a living child process, which can be set to die with it."""
        if actor.is_first:
            return False
        if any(each.has_children for each in actor.process.threads):
            return actor.thread.has_children
        return not actor.thread.native and any(not child.exit for child in self._job.children(actor.process))

    def _of_native(self, actor: Actor, need: Need) -> Could:
        """Return whether a native thread could do `need`. A new one may be a Python thread that was missed."""
        if self._two_looks and not ((earlier := self._job.earlier(actor)) and earlier.thread.native):
            return Could.UNKNOWN
        if is_parked(actor):
            return Could.NO
        # It may call back into Python, and nothing shows what it holds.
        is_unlikely = need in (COMMUNICATE, INTERRUPT, OBTAIN) and actor.role is not Role.COMMUNICATION
        return Could.NO if is_unlikely else Could.UNKNOWN


class NoReleasers(Releasers):
    """Lists no thread as able to unblock another, for the check that every thread of the job is itself blocked."""

    def fill(self, wait: Wait, waiter: Actor | None, process: Process, need: Need) -> None:
        pass

    def add(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        pass

    def add_if_seen(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        pass


def _by_role(actor: Actor, need: Need) -> Could | None:
    role = actor.role
    if role in (Role.HOUSEKEEPING, Role.IDLE):
        return Could.NO
    if role is Role.TRACKER:
        return _of_tracker(actor, need)
    if role is Role.COMMUNICATION:
        in_flight = any(each.pending for each in actor.process.memberships)
        if need is INTERRUPT or (need is COMMUNICATE and not in_flight):
            return Could.NO
        return Could.NOT_SEARCHED if actor.process.probe == "absent" else None
    if need in (INTERRUPT, OBTAIN) and role in (Role.UTILITY, Role.TIMER):
        return Could.NO
    return Could.YES if need is INTERRUPT and role is Role.WATCHDOG else None


def _of_tracker(actor: Actor, need: Need) -> Could:
    """Return whether an experiment tracker's thread could do `need`: only if it refers to the job's own objects."""
    reach = actor.thread.reach
    if need in (COMMUNICATE, OBTAIN) or (actor.process.probe == "absent" and not actor.thread.stack):
        return Could.NO
    if reach is None or not reach.nearby_complete or actor.process.probe == "absent":
        return Could.NOT_SEARCHED
    is_seen_to = bool(reach.objects) if need is WAKE else need.shows_in(replace(reach, raw_io=False))
    return Could.YES if is_seen_to else Could.NO


def _may_hold_a_terminal(process: Process) -> bool:
    return process.descriptors is None or any(each.hangs_up for each in process.descriptors.values())


def _by_search(reach: Reach | None, need: Need) -> Could:
    if reach is None:
        return Could.UNKNOWN
    if need.shows_in(reach):
        return Could.YES
    return Could.NO if reach.complete and reach.calls.isdisjoint(need.methods) else Could.UNKNOWN


def _by_callback(process: Process, need: Need) -> Could:
    """Return whether a callback that the job registered could do `need`, since any active thread may run one."""
    if process.callbacks is None:
        return Could.NOT_SEARCHED
    return Could.NO if _by_search(process.callbacks, need) is Could.NO else Could.UNKNOWN
