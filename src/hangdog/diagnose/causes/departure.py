"""A rank that has ended while the others still wait for it."""

from ...model.processes import Error, Process
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..job import Actor, JobIndex
from ..names import at, ending_text, error_text, place, process_name
from . import uneven
from .base import blame, exhausted
from .deaths import why_it_died

SAME_WAY_OUT = "make every rank take the same way out: broadcast the decision to stop, and end with a barrier."


def findings(job: JobIndex, departed: list[Process], waiting: list[Actor]) -> list[Finding]:
    if not departed:
        return []
    first = min(departed, key=lambda process: process.exit.time if process.exit else 0)
    return [explain(job, first, departed, [root.process for root in waiting])]


def explain(job: JobIndex, first: Process, departed: list[Process], others: list[Process]) -> Finding:
    assert first.exit
    name = f"rank {first.rank}"
    if raised := next((error for error in first.errors if error.kind == "uncaught"), None):
        summary = f"{name} raised {error_text(raised)}{at(raised.stack)}"
        locations, resource = place(job, raised.stack, "raised here", depth=3), exhausted(raised)
        fix = resource[1] if resource else "mend the exception; what the other ranks report follows from it."
        evidence = [f"{name} was the first to fail"]
        return blame(
            job, "resource-exhausted" if resource else "rank-exception", summary, [first], locations, evidence, fix
        )
    if first.exit.code == 0 and (short := uneven.finding(job, [first, *others])):
        return short
    alike = [each for each in departed if each.exit and each.exit.code == first.exit.code]
    death = why_it_died(job, first)
    who = name_ranks(each.rank for each in alike if each.rank is not None)
    steps = f" after {first.progress.steps} steps" if first.progress and first.progress.steps else ""
    summary = (
        f"{who} {ending_text(first.exit)}{steps}, while the other ranks still needed "
        f"{'it' if len(alike) == 1 else 'them'}"
    )
    fix = death.fix or (
        SAME_WAY_OUT if first.exit.code == 0 else "find what ended it; its own output, or `dmesg`, should say."
    )
    evidence = [f"{name} {ending_text(first.exit)}", *death.evidence]
    locations = place(job, first.exit.stack, "it was here")
    return blame(
        job, "resource-exhausted" if death.resource else "rank-exited", summary, alike, locations, evidence, fix
    )


def finished_early(job: JobIndex, blocked: Finding, waiting: list[Actor]) -> Finding:
    """That these ranks cannot exit is why the job hangs instead of crashing, but not what went wrong."""
    early = [job.ranks[rank] for rank in blocked.ranks]
    summary = f"{name_ranks(blocked.ranks)} reached the end of the program, while the other ranks still needed it"
    found = uneven.finding(job, [*early, *(root.process for root in waiting)])
    return found or blame(job, "rank-exited", summary, early, blocked.locations[:1], [blocked.summary], SAME_WAY_OUT)


def unseen(job: JobIndex, noticed: list[tuple[Process, Error]], silent: list[int]) -> Finding:
    """Only its peers tell of it."""
    process, error = noticed[0]
    summary = f"{name_ranks(silent) if silent else 'a rank'} went away, and the log does not say why"
    evidence = [f"{process_name(job, process)} is a victim: it raised {error_text(error)}"]
    fix = "give `hangdog explain` the logs of all ranks, and that node's `dmesg -T`."
    found = blame(job, "rank-exited" if silent else "unknown", summary, [], place(job, error.stack), evidence, fix)
    found.ranks, found.quotes = silent, list(error.quotes)
    return found
