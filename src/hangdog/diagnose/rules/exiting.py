"""Finds a rank that has left its program, by an exception or by finishing, and cannot exit."""

from collections.abc import Iterator

from ...libraries import c10d, cpython, is_users, users
from ...model.processes import Error
from ...model.report import Finding
from ..job import Actor
from ..wording import inside
from ..wording.names import distinct, doing, place, process_name, short, thread_name
from .base import Candidate, Tier, blame
from .context import RuleContext, WaitPath
from .faults import exception_finding, kind_of
from .paths import PathEnd, candidate_at


def _is_exiting(context: RuleContext, actor: Actor) -> bool:
    stack = actor.thread.stack
    if actor.process.exiting or any(code.on(stack) for code in cpython.EXITING) or c10d.LEAVING.on(stack[:2]):
        return True
    return _is_in_exit_handler(context, actor) if stack else actor.process.probe == "answered"  # past all Python


def _is_in_exit_handler(context: RuleContext, actor: Actor) -> bool:
    """Return whether a main thread is in an exit handler: the job said it was done, and no script is on its stack."""
    stack = actor.thread.stack
    in_program = any(is_users(frame.file) or frame.function == "<module>" for frame in stack)
    return context.ending.finished and actor.is_main and bool(stack) and not in_program


def held_back(context: RuleContext) -> Iterator[tuple[WaitPath, Error | None]]:
    """Yield, for each rank that is trying to exit, the chain of threads that blocks it, and its exception or None."""
    for root, paths in context.paths.items():
        exiting = _is_exiting(context, root)
        kinds = ("uncaught", "handling") if exiting else ("uncaught",)
        error = next((error for error in reversed(root.process.errors) if error.kind in kinds), None)
        if error or (exiting and not any(path.wait.kind in ("stopped", "input") for path in paths)):
            yield max(paths, key=lambda path: (-path.guesses, len(path.actors), bool(users(path.stack)))), error


def cannot_exit(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for each rank that has finished or raised and cannot exit. That outranks what blocks it."""
    for path, error in held_back(context):
        found, explains = exit_finding(path, error), (kind_of(error),) if error else ()
        # A rank that waits for the others to leave too may just be ahead of one that is in real trouble.
        tier = Tier.POSSIBLE if c10d.LEAVING.on(path.actors[0].thread.stack) else Tier.DEAD_END
        yield candidate_at(path, PathEnd(Tier.FAILURE if error else tier, found, explains=explains))


def exit_finding(path: WaitPath, error: Error | None) -> Finding:
    job, process, blocker = path.job, path.actors[0].process, path.actors[:2][-1]
    held = f"it cannot exit while {thread_name(job, blocker)} {doing(path.context.graph.waits[blocker])}"
    started = blocker.thread.origin or (blocker.process.origin if blocker.is_main else ())
    locations = place(job, blocker.thread.stack) + place(job, started, "started here")
    if cpython.QUEUE_FEEDER.on(blocker.thread.stack):
        held = "it cannot exit until a multiprocessing queue is flushed, and nobody reads that queue any more"
        gone = [child for child in job.children(process) if child.exit]
        locations += [each for child in gone[-1:] for each in place(job, child.origin, "this process has ended")]
        fix = "empty the queue before the end, or call `cancel_join_thread()` on it if its last items may be lost."
    elif _is_in_exit_handler(path.context, blocker):
        held = f"it is in an exit handler, at {short(blocker.thread.stack[-1])}"
        fix = "close whatever registered that handler before the script ends, with a time-out."
    elif blocker is path.actors[0] and cpython.JOINS_THREADS_AT_EXIT.on(blocker.thread.stack):
        held = "Python waits at exit for every thread that is not a daemon, and one has not ended"
        fix = "stop the job's threads and pools in a `finally`, or start them with `daemon=True`."
    elif users(blocker.thread.stack) and not blocker.is_main:
        fix = "stop that thread in a `finally`, or start it with `daemon=True`."
    elif entered := [each for each in inside.packages(blocker) if each != "torch"]:
        fix = f"close what the job has opened with {entered[0]} before the script ends, in a `finally`."
    elif blocker is path.actors[0] and not (path.wait.owners or path.wait.possible_releasers):
        fix = path.context.next_step(f"nothing shows what holds it: see `py-spy dump --native --pid {process.pid}`.")
    else:
        fix = "stop and join the job's threads, pools and child processes in a `finally` before it ends."
    if error is None:
        summary = f"{process_name(job, process)} has finished its work and cannot exit"
        return blame(job, "exit-blocked", summary, [process], locations + path.here(depth=2), [held], fix)
    fix = f"mend the exception. So that a failure ends the job next time, {fix}"
    found = exception_finding(job, [process], error, ", and cannot exit", [held], fix)
    found.locations = distinct(found.locations[:1] + locations)
    return found
