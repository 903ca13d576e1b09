"""For trouble that has a cause of its own, such as an exception or an empty queue: the branch that may have led to it.

An early exit, a skipped statement or a silent handler often does its harm somewhere else, and later.
"""

from collections.abc import Callable, Sequence

from ...libraries import users
from ...model.base import Frame
from ...model.processes import Process
from ...model.report import Finding, Location
from ..job import JobIndex
from ..wording.names import distinct, location
from .describe import seen_way
from .suspects import Suspect, all_branches

PLACE = 2  # it comes after so many of the finding's own lines
# Of these, something that was left undone is a likely origin.
_BY_OMISSION = (
    *("rank-exception", "rank-exited", "producer-gone", "worker-died", "orphaned-lock", "exit-blocked", "lock-cycle"),
    *("rendezvous-incomplete", "busy-loop", "unknown"),
)


def add_skipped_code(job: JobIndex, finding: Finding, processes: Sequence[Process]) -> None:
    culprits = [process for each in finding.processes if (process := job.processes.get(each.key))]
    lines, near = _lines_about(finding, culprits[:1])
    readers = {(each.file, line): each for each in reversed(lines) for line in job.source(each).fed_by}
    blamed = set(map(id, culprits))

    def feeds(each: Suspect) -> bool:
        return (each.frame.file, each.frame.line) in readers

    def strayed(each: Suspect) -> bool:
        by_a_culprit = not blamed or not blamed.isdisjoint(map(id, each.trace.takers))
        return each.took_rare_path and by_a_culprit and each.branch.effect != "output"

    def could_have(each: Suspect) -> bool:
        return finding.cause in _BY_OMISSION and each.is_open and (each.is_local or each.branch.kind == "except")

    def is_named(each: Suspect) -> bool:
        """As by a framework, of a hook that gave it nothing."""
        return any(f"`{each.frame.function}`" in error.message for process in culprits for error in process.errors)

    tests: list[Callable[[Suspect], object]] = [
        lambda each: strayed(each) and each.trace.times < 2 and (feeds(each) or _cuts_short(each) or each.is_local),
        lambda each: could_have(each) and feeds(each),
        lambda each: could_have(each) and _cuts_short(each) and (each.frame.file, each.frame.function) in near,
        lambda each: finding.cause == "rank-exception" and _may_return_early(each) and (feeds(each) or is_named(each)),
    ]
    branches = [each for each in all_branches(job, processes, []) if not each.branch.is_loop]
    for test in tests:
        if found := [each for each in branches if test(each)]:
            best = min(
                found, key=lambda each: (not each.is_seen, each.trace.alike, not feeds(each), _order(each, lines))
            )
            told = _location(job, best, strayed(best), readers.get((best.frame.file, best.frame.line)))
            finding.locations = distinct([*finding.locations[:PLACE], told, *finding.locations])
            return


def _places(process: Process) -> list[Frame]:
    """Where its threads are, and the functions that those which have ended ran."""
    stacks = [process.last_stack, *(thread.stack for thread in process.threads)]
    stacks += [past.stack for past in process.ended_threads]
    return [frame for stack in stacks for frame in users(stack)]


def _cuts_short(each: Suspect) -> bool:
    return bool(each.branch.exit) or each.branch.kind == "except"


def _may_return_early(each: Suspect) -> bool:
    return each.is_open and each.branch.exit == "return"


def _order(each: Suspect, lines: list[Frame]) -> tuple[object, ...]:
    """A guard on the rank alone is mostly there by design."""
    distance = min((abs(line.line - each.frame.line) for line in lines if line.file == each.frame.file), default=0)
    return not each.is_local and each.branch.kind != "except", each.bases == ["rank"], distance, each.frame.key


def _location(job: JobIndex, suspect: Suspect, strayed: bool, reader: Frame | None) -> Location:
    if strayed:
        return location(job, suspect.frame, seen_way(suspect))
    return location(job, suspect.frame, f"this decides what line {reader.line} reads" if reader else "a way out")


def _lines_about(finding: Finding, culprits: list[Process]) -> tuple[list[Frame], set[tuple[str, str]]]:
    """The lines that a finding and its culprits are at, and the files and functions that those have been seen in."""
    lines = [Frame(each.file, each.line) for each in finding.locations]
    lines += [frame for process in culprits for frame in users(process.last_stack)]
    return lines, {(frame.file, frame.function) for process in culprits for frame in _places(process)}
