"""Reads waits for the GIL, in a process where one call has kept it since the look before."""

from ....model.processes import Process
from ...job import Actor, JobIndex
from ..graph import Wait

LEAST_WAKES_PER_S = 20  # a thread that wants the GIL asks for it again every 5 ms


def holder(job: JobIndex, process: Process) -> Actor | None:
    """Return the thread that held the GIL in both looks, on one line, or None."""
    actor = next((each for each in job.actors(process) if each.thread.holds_gil), None)
    earlier = job.earlier(actor) if actor else None
    return (
        actor if actor and earlier and earlier.thread.holds_gil and earlier.thread.stack == actor.thread.stack else None
    )


def read(job: JobIndex, actor: Actor) -> Wait | None:
    if actor.process.probe == "answered" or actor.thread.holds_gil or (actor.thread.native and actor.role):
        return None
    owner, earlier = holder(job, actor.process), job.earlier(actor)
    if owner is None or earlier is None or earlier.thread.stack != actor.thread.stack:
        return None
    then, now, seconds = earlier.thread, actor.thread, job.now.time - job.evidence.snapshots[-2].time
    keeps_waking = (now.switches or 0) - (then.switches or 0) > LEAST_WAKES_PER_S * seconds
    calls = [each.syscall for each in (then, now) if each.syscall]
    only_asks = all(each.kind == "futex" for each in calls) and now.cpu_s - then.cpu_s < seconds / 10
    if keeps_waking and only_asks:
        return Wait("gil", "the GIL", [owner], may_move_because="it gets the GIL when that call returns")
    return None
