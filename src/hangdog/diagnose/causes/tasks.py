"""An asyncio loop that can never wake, because its tasks wait for asyncio's own locks."""

from ...libraries import users
from ...model.base import Stack
from ..frames import find
from ..names import at, place
from .base import blame
from .reading import STRONG, Reading, Trail


def read(trail: Trail) -> Reading | None:
    job, tasks = trail.job, trail.actor.thread.tasks

    def holds(task: Stack) -> bool:
        return any(job.source(frame).within for frame in users(task))

    locking = [task for task in tasks if find(task[:1], "asyncio/locks.py", "acquire")]
    if not trail.stuck or not locking or any(holds(task) for task in tasks if task not in locking):
        return None
    locking.sort(key=holds, reverse=True)
    locations = [each for task in (*locking, *tasks) for each in place(job, task)]
    waits = f"a task of {trail.who} waits for an asyncio lock{at(locking[0])}"
    if holds(locking[0]):
        evidence = ["it is inside another `async with`, and no task can run"]
        fix = "take locks in the same order in every task, and never twice: an asyncio lock is not re-entrant."
        found = blame(job, "lock-cycle", f"{waits} while it holds one", [trail.actor.process], locations, evidence, fix)
    else:
        evidence = ["no task is inside an `async with`, and none can run"]
        fix = "take the lock with `async with`, so that it is released when its task raises or is cancelled."
        summary = f"{waits}, which was never released"
        found = blame(job, "orphaned-lock", summary, [trail.actor.process], locations, evidence, fix)
    return Reading(STRONG, found, "nobody")
