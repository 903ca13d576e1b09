"""A rank that has left its program, by an exception or by finishing, and cannot exit."""

from ...libraries import users
from ...model.report import Finding
from ..frames import C10D, find
from ..job import Actor
from ..names import at, error_text, place, process_name
from .base import blame
from .reading import Trail


def is_exiting(actor: Actor) -> bool:
    stack = actor.thread.stack
    if find(stack, "threading.py", "_shutdown") or find(stack, "multiprocessing/util.py", "_exit_function"):
        return True
    if find(stack[:2], C10D, "destroy_process_group"):
        return True
    return actor.process.probe == "answered" and not stack  # past the last line of Python


def reframe(trail: Trail, inner: Finding) -> Finding:
    """What keeps it from exiting matters less than that it is trying to."""
    job, root = trail.job, trail.actors[0]
    process, name = root.process, process_name(job, root.process)
    kinds = ("uncaught", "handling") if is_exiting(root) else ("uncaught",)
    raised = next((error for error in reversed(process.errors) if error.kind in kinds), None)
    if not raised and (not is_exiting(root) or inner.cause in ("process-stopped", "awaiting-input")):
        return inner
    blocker = trail.actors[min(1, len(trail.actors) - 1)]
    held = (
        f"it cannot exit while {Trail(job, trail.graph, (blocker,), 0).who} waits for {trail.graph.waits[blocker].what}"
    )
    locations = place(job, blocker.thread.stack) + place(
        job, blocker.thread.origin or blocker.process.origin * blocker.is_main, "started here"
    )
    if find(blocker.thread.stack, "multiprocessing/queues.py", "_feed"):
        held = "it cannot exit until a multiprocessing queue is flushed, and nobody reads that queue any more"
        fix = "empty the queue before the end, or call `cancel_join_thread()` on it if its last items may be lost."
    elif users(blocker.thread.stack) and not blocker.is_main:
        fix = "stop that thread in a `finally`, or start it with `daemon=True`."
    else:
        fix = "stop and join the job's threads, pools and child processes in a `finally` before it ends."
    if raised:
        summary = f"{name} raised {error_text(raised)}{at(raised.stack)}, and cannot exit"
        locations = place(job, raised.stack, "raised here") + locations
        fix = f"mend the exception. So that a failure ends the job next time, {fix}"
        return blame(job, "rank-exception", summary, [process], locations, [held], fix)
    summary = f"{name} has finished its work and cannot exit"
    return blame(job, "exit-blocked", summary, [process], locations + inner.locations, [held], fix)
