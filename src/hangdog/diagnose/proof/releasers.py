"""Which threads could release a wait that has no known owner."""

from collections.abc import Callable
from typing import TypeVar

from ...model.processes import Process
from ...model.threads import Reach, Subject, Thread
from ..job import Actor, JobIndex

S = TypeVar("S", bound=Subject)

REACH_ASSUMED = "A side thread cannot release a wait on an object that neither its variables nor its code lead to."


def subject(thread: Thread, kind: type[S]) -> S | None:
    for each in thread.subjects:
        if isinstance(each, kind):
            return each
    return None


def is_parked(actor: Actor) -> bool:
    """A native pool thread with nothing to do. It runs only what another thread hands it."""
    call = actor.thread.syscall
    native = actor.process.probe == "answered" and actor.thread.ident is None
    return native and call is not None and call.kind == "futex" and call.timed is False


def able(job: JobIndex, process: Process, reaches: Callable[[Reach], bool]) -> tuple[list[Actor], str | None]:
    """The threads of a process that could get at something, and the assumption made if any was ruled out."""
    candidates = [actor for actor in job.active(process) if not is_parked(actor)]
    found = [actor for actor in candidates if _may_reach(actor, reaches)]
    return found, REACH_ASSUMED if len(found) < len(candidates) else None


def _may_reach(actor: Actor, reaches: Callable[[Reach], bool]) -> bool:
    reach = actor.thread.reach
    runs_the_program = actor.is_main and not actor.process.multiprocessing
    return reach is None or not reach.complete or runs_the_program or reaches(reach)
