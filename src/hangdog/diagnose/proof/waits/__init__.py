"""Works out what each thread waits for. One module per kind of wait; each gives None for any other kind."""

from collections.abc import Callable, Iterable

from ....libraries import is_in_tracker
from ...job import Actor, JobIndex
from ..graph import Graph, Wait
from ..stillness import why_not_still
from . import channels, children, collectives, gpu, loaders, locks, rendezvous


def build_graph(job: JobIndex, two_looks: bool = True, also: Iterable[Actor] = ()) -> Graph:
    """With `two_looks` off, it shows what would be proved if a second look agreed."""
    readers: tuple[Callable[[JobIndex, Actor], Wait | None], ...] = (
        _stopped,
        loaders.read,
        rendezvous.Reader().read,
        gpu.Reader(job).read,
        collectives.Reader(job).read,
        children.read,
        channels.read,
        locks.read,
    )

    def wait_of(actor: Actor) -> Wait:
        wait = next(filter(None, (read(job, actor) for read in readers)), None) or _not_waiting(actor)
        if not wait.may_move_because:
            wait.may_move_because = why_not_still(job, actor, wait, two_looks)
            wait.possible_releasers = [*wait.possible_releasers, *_interrupters(job, actor), *_bookkeepers(job, actor)]
        if wait.may_move_because and actor.is_main and actor.thread.state == "S" and not actor.thread.stack:
            wait.possible_releasers = [*wait.possible_releasers, *_stopped_children(job, actor)]
        return wait

    return Graph([*job.roots, *also], wait_of)


def _stopped(job: JobIndex, actor: Actor) -> Wait | None:
    return (
        Wait("stopped", "suspended", may_move_because="SIGCONT would resume it") if actor.thread.state == "T" else None
    )


def _stopped_children(job: JobIndex, actor: Actor) -> list[Actor]:
    """Where a thread's stack cannot be read, they are the best guess at what it waits for."""
    mains = (job.main(child) for child in job.children(actor.process) if not child.exit)
    return [main for main in mains if main.thread.state == "T"]


def _not_waiting(actor: Actor) -> Wait:
    thread = actor.thread
    if thread.state == "R":
        return Wait("running", "running", may_move_because="it is running")
    if thread.syscall and thread.syscall.kind == "sleep":
        return Wait("sleep", "sleeping", may_move_because="it is only sleeping")
    return Wait("unknown", "waiting" if thread.state else "not seen", may_move_because="its wait is not understood")


def _bookkeepers(job: JobIndex, actor: Actor) -> list[Actor]:
    """A tracker's threads release nobody, except a thread that has called into the tracker, say to flush it."""
    if not is_in_tracker(actor.thread.stack):
        return []
    threads = (each for process in job.neighbours(actor.process) for each in job.actors(process))
    return [each for each in threads if each is not actor and is_in_tracker(each.thread.stack)]


def _interrupters(job: JobIndex, actor: Actor) -> list[Actor]:
    """A watchdog of the job's own can break any wait of the process that started it, as can a SIGCHLD handler."""
    children = job.children(actor.process) if actor.is_main and actor.process.handles_children else ()
    family = (actor.process, *job.children(actor.process)) if actor.is_main else ()
    threads = (each for process in family if process.rank in (None, actor.process.rank) for each in job.active(process))
    found = [each for each in threads if each is not actor and each.thread.reach and each.thread.reach.interrupts]
    return found + [job.main(child) for child in children if not child.exit]
