"""The one place that answers "could this thread release that?".

The answer is yes, unknown, or no together with the assumption behind it. Unknown is treated as yes, and it is what
every path here gives unless it has something in hand to say no with. No other module reads a thread's reach, and the
readers of waits never drop a thread themselves: they say what would end the wait, as a `Need`, and `fill` sorts the
threads into the wait's releasers and its exclusions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from ...libraries import is_in_tracker
from ...libraries.base import Role
from ...model.processes import Process
from ...model.threads import Reach
from ..job import Actor, JobIndex
from .assumptions import Assumption, Basis
from .graph import Wait


class Could(Enum):
    YES = "yes"
    UNKNOWN = "unknown"


Answer = Could | Assumption


@dataclass(frozen=True)
class Need:
    """Something that a thread would have to do."""

    shows_in: Callable[[Reach], bool]
    in_code: bool = False  # it takes a call that would stand in the code, so reading all of that settles it
    any_code: bool = False  # any native call might do it, so no search can say no


COMMUNICATE = Need(lambda reach: reach.communicates, in_code=True)
INTERRUPT = Need(lambda reach: reach.interrupts, in_code=True)
OBTAIN = Need(lambda reach: reach.opens)  # a pipe or a semaphore that its process does not have yet
# For an object that was not identified. Only signal handlers are searched for it, and then any object may be the one.
WAKE = Need(lambda handlers: handlers.guessed and bool(handlers.objects), any_code=True)


def touch(target: int) -> Need:
    return Need(lambda reach: target in reach.objects)


def post(semaphore: str) -> Need:
    return Need(lambda reach: semaphore in reach.semaphores)


def use(descriptor: int) -> Need:
    return Need(lambda reach: reach.raw_io or descriptor in reach.fds)


def is_parked(actor: Actor) -> bool:
    """Whether it is a native pool's thread with nothing to do."""
    call = actor.thread.syscall
    return actor.thread.native and call is not None and (call.kind, call.timed, call.shared) == ("futex", False, False)


class Releasers:
    def __init__(self, job: JobIndex, two_looks: bool) -> None:
        self._job = job
        self._two_looks = two_looks

    def could(self, actor: Actor, need: Need) -> Answer:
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
        own = _searched(thread.reach, need)
        return own if isinstance(own, Could) else _weaker(own, _by_callback(process, need))

    def could_a_trainer_interrupt(self, main: Actor) -> Answer:
        """Of a rank's or a loader worker's main thread, which is ruled out unless its own code is seen to signal."""
        if main.thread.reach is None and main.process.probe == "answered" and main.role is None:
            return Assumption.NOT_SEARCHED
        return Could.UNKNOWN if main.thread.reach and main.thread.reach.interrupts else Assumption.NO_WATCHDOG

    def fill(self, wait: Wait, waiter: Actor | None, process: Process, need: Need) -> None:
        """Sort the threads of a process, bar the waiter, and its signal handlers by whether they could end the wait."""
        if process.exit:
            return
        self.sort(wait, (each for each in self._job.actors(process) if each is not waiter), need)
        if need.in_code or (process.probe == "absent" and not self._job.main(process).thread.stack):
            return  # a handler waits for its turn behind a collective, and another program's is its own main thread
        if waiter and waiter.thread.native:
            return  # a handler is Python, and has no hold on what native threads wait for
        handlers = process.handlers
        if handlers is None or not handlers.complete:
            wait.assume(Assumption.UNSEEN_SIGNALS)
        elif need.shows_in(handlers):
            wait.may_move_because = "one of its signal handlers could release it"
        elif handlers.guessed:
            wait.assume(Assumption.HANDLERS)

    def sort(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        for actor in actors:
            answer = self.could(actor, need)
            if isinstance(answer, Could):
                wait.possible_releasers = [*wait.possible_releasers, actor]
            else:
                wait.assume(answer, None if answer.basis is Basis.FACT else actor)

    def latecomers(self, wait: Wait, waiter: Actor, holders: Iterable[Process]) -> None:
        """Sort the threads of the waiter's helpers that lack a pipe or a semaphore, and may yet be given it."""
        job, process = self._job, waiter.process
        known, rank = set(map(id, (process, *holders, *job.ancestors(process)))), job.rank_of(process)
        for other in job.neighbours(process):
            if id(other) not in known and other.rank is None and job.rank_of(other) == rank:
                self.sort(wait, job.actors(other), OBTAIN)

    def breakers(self, wait: Wait, processes: Iterable[Process], need: Need) -> None:
        """Of a lock that has an owner: add only the threads that are seen to reach it and to release locks by hand."""
        wait.assume(Assumption.OWNER)
        actors = (each for process in processes for each in self._job.actors(process))
        self.if_seen(wait, (each for each in actors if each.thread.reach and each.thread.reach.unlocks), need)

    def if_seen(self, wait: Wait, actors: Iterable[Actor], need: Need) -> None:
        """Add those that are seen to be able to, for a wait whose other threads have been sorted by another need."""
        for actor in actors:
            known = actor in wait.owners or actor in wait.possible_releasers
            if actor.thread.reach and need.shows_in(actor.thread.reach) and not known:
                wait.possible_releasers = [*wait.possible_releasers, actor]

    def trackers_called(self, waiter: Actor) -> list[Actor]:
        """The trackers' threads, if the waiter has called into a tracker, say to flush it."""
        if not is_in_tracker(waiter.thread.stack):
            return []
        threads = (each for process in self._job.neighbours(waiter.process) for each in self._job.actors(process))
        return [each for each in threads if each is not waiter and is_in_tracker(each.thread.stack)]

    def _may_have_children(self, actor: Actor) -> bool:
        """Of a side thread. Where no thread is seen to have started a living child of its process, any may have."""
        if actor.is_first:
            return False
        if any(each.has_children for each in actor.process.threads):
            return actor.thread.has_children
        return not actor.thread.native and any(not child.exit for child in self._job.children(actor.process))

    def _of_native(self, actor: Actor, need: Need) -> Answer:
        """It gets at Python only through callbacks. One that is new may be a Python thread that the probe missed."""
        if self._two_looks and not ((earlier := self._job.earlier(actor)) and earlier.thread.native):
            return Could.UNKNOWN
        if is_parked(actor):
            return Assumption.PARKED_THREAD
        if need.any_code or actor.role is Role.COMMUNICATION:
            return Could.UNKNOWN
        own = Assumption.READ_IN_FULL if need is COMMUNICATE else Assumption.NATIVE_THREAD
        return _weaker(own, _by_callback(actor.process, need))


def _by_role(actor: Actor, need: Need) -> Answer | None:
    role = actor.role
    if role in (Role.HOUSEKEEPING, Role.IDLE):
        return Assumption.LIBRARY_THREAD
    if role is Role.TRACKER:
        return _of_tracker(actor, need)
    if role is Role.COMMUNICATION:
        in_flight = any(each.pending for each in actor.process.memberships)
        if need is INTERRUPT or (need is COMMUNICATE and not in_flight):
            return Assumption.LIBRARY_THREAD
        return Assumption.NOT_SEARCHED if actor.process.probe == "absent" else None
    if need in (INTERRUPT, OBTAIN) and role in (Role.UTILITY, Role.TIMER):
        return Assumption.LIBRARY_THREAD
    return Could.YES if need is INTERRUPT and role is Role.WATCHDOG else None


def _of_tracker(actor: Actor, need: Need) -> Answer:
    """Its role is enough, unless it has been handed something of the job's, which a search may show."""
    reach = actor.thread.reach
    if need in (COMMUNICATE, OBTAIN) or (actor.process.probe == "absent" and not actor.thread.stack):
        return Assumption.TRACKER
    if reach is None or actor.process.probe == "absent":
        return Assumption.NOT_SEARCHED
    is_seen_to = bool(reach.objects) if need is WAKE else need.shows_in(replace(reach, raw_io=False))
    return Could.YES if is_seen_to else Assumption.TRACKER


def _may_hold_a_terminal(process: Process) -> bool:
    return process.descriptors is None or any(each.hangs_up for each in process.descriptors.values())


def _searched(reach: Reach | None, need: Need) -> Answer:
    if reach is not None and need.shows_in(reach):
        return Could.YES
    if reach is None or not reach.complete:
        return Could.UNKNOWN
    if not need.in_code:
        return Assumption.OUT_OF_REACH
    return Assumption.PARTLY_READ if reach.guessed else Assumption.READ_IN_FULL


def _by_callback(process: Process, need: Need) -> Answer:
    """Any live thread may run a callback, but need not: so one that could interrupt is not known to be a way out."""
    if process.callbacks is None:
        return Assumption.NOT_SEARCHED
    answer = _searched(process.callbacks, need)
    return Could.UNKNOWN if isinstance(answer, Could) else answer


def _weaker(own: Assumption, other: Answer) -> Answer:
    return other if isinstance(other, Could) or other.basis < own.basis else own
