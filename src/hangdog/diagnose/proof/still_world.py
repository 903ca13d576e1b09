"""Decides whether nothing in the job moves or can wake, which is what `hung` means.

A waiting thread is woken by another thread, by a timer, or from outside the job. So if every thread is blocked, none
has a timer and none waits on the outside, then none will ever run again. Who could release whom does not matter, and
no search, role or reading of the source is asked.

The alternative is to rule out each active thread by what its code can reach. Python can reach anything from anywhere,
so that is only ever a guess, and `releasers` makes it for the lesser verdict of likely hung.

The holes: a process outside the job that signals it or opens one of its semaphores, and a library's polling loop that
does more than `libraries` says, by a patch that `probe.polling` does not see.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...libraries import launchers
from ...libraries.base import Role
from ...model.processes import Process
from ..devices import devices
from ..job import Actor, JobIndex
from .assumptions import Guess
from .graph import Graph
from .releasers import NoReleasers, is_parked
from .unchanged import has_slept
from .waits import build_graph

IDLE_CPU_S = 0.05  # between two looks; a loop that only polls uses less


class Obstacle(NamedTuple):
    """One reason why a hang is not proved, such as a thread that still runs, with the assumption that dismisses it."""

    guess: Guess
    actor: Actor | None = None


def obstacles(job: JobIndex, two_looks: bool) -> Iterator[Obstacle]:
    """Yield each reason why the job might resume, such as a running thread or a timer. It is hung only with none."""
    living = [process for process in job.now.processes if not process.exit]
    threads = [actor for process in living for actor in job.actors(process) if not is_idle(job, actor, two_looks)]
    graph = build_graph(job, two_looks, threads, NoReleasers(job, two_looks))

    if job.now.silent_nodes or job.now.absent_nodes:
        yield Obstacle(Guess.UNSEEN_PROCESS)
    for process in living:
        if guess := _could_wake_it(job, graph, process):
            yield Obstacle(guess, job.main(process))
    for actor in threads:
        if actor not in graph.stuck:
            yield Obstacle(Guess.ACTIVE_THREAD, actor)
        elif actor.role is Role.LAUNCHER and launchers.is_embedded(actor.thread.stack):
            yield Obstacle(Guess.OWN_LAUNCHER, actor)
    if two_looks and job.has_lost_a_thread:  # it may have woken another that we had already read
        yield Obstacle(Guess.ACTIVE_THREAD)
    if any(device.load == "working" for device in devices(job)):
        yield Obstacle(Guess.BUSY_GPU)
    for wait in graph.waits.values():
        yield from map(Obstacle, wait.guesses)
        if wait.gaps:
            yield Obstacle(Guess.UNSEEN_PROCESS)


def is_idle(job: JobIndex, actor: Actor, two_looks: bool) -> bool:
    """Return whether a thread is a library's background thread that does nothing until it is handed a task."""
    thread, earlier = actor.thread, job.earlier(actor) if two_looks else actor
    if actor.is_first or earlier is None:
        return False
    if not thread.native:
        is_waiting = actor.role is Role.IDLE and earlier.thread.io_bytes == thread.io_bytes
        return is_waiting and not _may_notice_a_lost_parent(job, actor)
    if is_parked(actor):
        return has_slept(earlier.thread, thread)
    # A backend's own loop polls all the time, and NCCL's spins for as long as a collective is unfinished.
    only_polls = thread.cpu_s - earlier.thread.cpu_s < IDLE_CPU_S
    return actor.role is Role.HOUSEKEEPING and (only_polls or any(each.pending for each in actor.process.memberships))


def _could_wake_it(job: JobIndex, graph: Graph, process: Process) -> Guess | None:
    """Return the kind of thing, such as a timer, that could wake a process whose threads are all blocked."""
    if process.probe != "answered" or process.alarm is not False:
        return Guess.UNSEEN_PROCESS
    if any(each.is_timer for each in (process.descriptors or {}).values()):
        return Guess.KERNEL_TIMERS
    return Guess.HANDLERS if _may_run_a_handler(job, graph, process) else None


def _may_notice_a_lost_parent(job: JobIndex, actor: Actor) -> bool:
    """Return whether a thread polls in a helper process whose parent has gone. Libraries then end such a helper."""
    process, parent, call = actor.process, job.parent(actor.process), actor.thread.syscall
    if (parent and not parent.exit) or (call and call.timed is False):
        return False
    return not any(process is each for root in job.roots for each in (root.process, *job.ancestors(root.process)))


def _may_run_a_handler(job: JobIndex, graph: Graph, process: Process) -> bool:
    """Return whether a signal handler of the job's is running, or it or a hook could run at any moment."""
    first = next(actor for actor in job.actors(process) if actor.is_first)
    if process.handlers is None or first.thread.in_handler:
        return True
    # Python runs a handler only between calls, so never while the thread is in a collective.
    in_collective = graph.waits[first].kind in ("collective", "p2p")
    may_have_any = process.handlers.guessed or not process.handlers.complete
    return may_have_any and not in_collective and first.role is not Role.LAUNCHER
