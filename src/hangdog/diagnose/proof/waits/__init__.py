"""Works out what each thread waits for. One module per kind of wait; each gives None for any other kind."""

from collections.abc import Callable, Iterable
from functools import partial

from ....libraries.base import Role
from ...job import Actor, JobIndex
from ..assumptions import Gap
from ..graph import Graph, Wait
from ..releasers import Releasers
from ..unchanged import why_it_may_wake
from . import channels, children, collectives, exchanges, gil, gpu, loaders, locks, rendezvous, tasks
from .members import Members


def build_graph(
    job: JobIndex, two_looks: bool = True, also: Iterable[Actor] = (), releasers: Releasers | None = None
) -> Graph:
    """Build the wait-for graph from the training threads and the threads in `also`.

    With `two_looks` off, blocked threads are not checked against the previous snapshot of the job.
    """
    releasers = releasers or Releasers(job, two_looks)
    members = Members(job, releasers)
    gpus = gpu.GpuWaits(members)
    readers: tuple[Callable[[Actor], Wait | None], ...] = (
        _stopped,
        partial(gil.read, job),
        tasks.TaskWaits(job, releasers).read,
        exchanges.ExchangeWaits(job, releasers).read,
        partial(loaders.read, job, releasers),
        rendezvous.RendezvousWaits(job, releasers).read,
        gpus.read,
        collectives.CollectiveWaits(members).read,
        partial(children.read, job),
        channels.ChannelWaits(job, releasers).read,
        locks.LockWaits(job, releasers).read,
    )

    def wait_of(actor: Actor) -> Wait:
        wait = next(filter(None, (read(actor) for read in readers)), None) or _not_waiting(job, actor)
        if not wait.may_move_because and actor.role is not Role.LAUNCHER:  # which wakes all the time, to no effect
            wait.may_move_because = why_it_may_wake(job, actor, wait, two_looks)
            _add_signals(job, actor, wait)
            if trackers := releasers.trackers_called(actor, wait):
                wait.possible_releasers = [*wait.possible_releasers, *trackers]
        if wait.may_move_because and (watched := children.polled(job, actor, wait)):
            wait.possible_releasers = [*wait.possible_releasers, *watched]
        return gpus.behind_a_mismatch(actor, wait)

    return Graph([*job.roots, *also], wait_of)


def _stopped(actor: Actor) -> Wait | None:
    if actor.thread.state != "T":
        return None
    return Wait("stopped", "suspended", may_move_because="SIGCONT would resume it")


def _not_waiting(job: JobIndex, actor: Actor) -> Wait:
    thread, earlier = actor.thread, job.earlier(actor)
    # A thread that computes sleeps for a moment whenever another takes the GIL, as our own does to answer.
    has_computed = earlier is not None and earlier.thread.state == "R" and thread.cpu_s > earlier.thread.cpu_s
    if thread.state == "R" or (thread.state == "S" and not thread.syscall and has_computed):
        return Wait("running", "running", may_move_because="it is running")
    if thread.syscall and thread.syscall.kind == "sleep":
        return Wait("sleep", "sleeping", may_move_because="it is only sleeping")
    return Wait("unknown", "waiting" if thread.state else "not seen")


def _children(job: JobIndex, actor: Actor) -> list[Actor]:
    return [job.main(child) for child in job.children(actor.process) if not child.exit]


def _add_signals(job: JobIndex, actor: Actor, wait: Wait) -> None:
    """Record in a thread's wait that a signal could interrupt it: an alarm, or SIGCHLD if there is a handler."""
    process = actor.process
    if actor.role is Role.SHELL:
        return
    if process.alarm is None:
        wait.note_gap(Gap.SIGNALS)
    if actor.is_first and process.handles_children:
        wait.possible_releasers = [*wait.possible_releasers, *_children(job, actor)]
    elif actor.is_first and process.handles_children is None:
        for child in _children(job, actor):
            wait.note_gap(Gap.SIGNALS, child)
