"""Finds the branch that may have led to trouble with a cause of its own, such as an exception or an empty queue.

An early exit, a skipped statement or a silent handler often does its harm somewhere else, and later.
"""

from collections.abc import Sequence

from ...libraries import users
from ...model.base import Frame
from ...model.processes import Process
from ...model.report import Finding
from ..job import JobIndex
from ..wording.names import distinct, location
from .describe import seen_way
from .suspects import Suspect, all_branches


def add_skipped_code(job: JobIndex, finding: Finding, processes: Sequence[Process]) -> None:
    """Add to a finding's locations the `if` or `except` that most likely skipped code and so led to the failure.

    It comes second if a blamed process was seen to take it, and otherwise last.
    """
    culprits = [process for each in finding.processes if (process := job.processes.get(each.key))]
    lines = [Frame(each.file, each.line) for each in finding.locations]
    lines += [frame for process in culprits[:1] for frame in users(process.last_stack)]
    readers = {(each.file, line): each for each in reversed(lines) for line in job.source(each).fed_by}
    branches = [each for each in all_branches(job, processes, []) if not each.branch.is_loop]
    for each in branches:
        each.feeds = (each.frame.file, each.frame.line) in readers
    known = finding.locations
    if seen := [each for each in branches if _was_taken_once(each, culprits)]:
        best = min(seen, key=lambda each: _order(each, lines))
        finding.locations = distinct([*known[:1], location(job, best.frame, seen_way(best)), *known])
    elif guesses := [each for each in branches if _could_have_skipped(each, culprits)]:
        best = min(guesses, key=lambda each: _order(each, lines))
        reader = readers.get((best.frame.file, best.frame.line))
        note = f"this decides what line {reader.line} reads" if reader else "this can skip the code after it"
        finding.locations = distinct([*known, location(job, best.frame, note)])


def _was_taken_once(each: Suspect, culprits: list[Process]) -> bool:
    by_a_culprit = not culprits or not set(map(id, culprits)).isdisjoint(map(id, each.trace.takers))
    matters = each.branch.effect != "output" and (each.feeds or each.branch.exit or _can_differ(each))
    return bool(each.took_rare_path and each.trace.times < 2 and by_a_culprit and matters)


def _could_have_skipped(each: Suspect, culprits: list[Process]) -> bool:
    """Return whether the `if` or `except` `each` can skip setting a value that the failing line reads.

    One that can cut short a function which a blamed process ran counts too.
    """
    frame, errors = each.frame, (error for process in culprits for error in process.errors)
    # A framework's exception names the hook that returned None.
    is_read = each.feeds or any(f"`{frame.function}`" in error.message for error in errors)
    stacks = [thread.stack for first in culprits[:1] for thread in first.threads]
    stacks += [past.stack for first in culprits[:1] for past in first.ended_threads]
    was_run = any((own.file, own.function) == (frame.file, frame.function) for stack in stacks for own in stack)
    exits_early = was_run and (each.branch.exit or each.branch.kind == "except")
    return each.is_open and bool(
        (is_read or exits_early) if _can_differ(each) else is_read and each.branch.exit == "return"
    )


def _can_differ(each: Suspect) -> bool:
    return each.is_local or each.branch.kind == "except"


def _order(each: Suspect, lines: list[Frame]) -> tuple[object, ...]:
    """Return a key that sorts `if`s by how likely each is to have caused the failure at `lines`.

    A test of the rank alone sorts late, since it is mostly there by design.
    """
    distance = min((abs(line.line - each.frame.line) for line in lines if line.file == each.frame.file), default=0)
    by_evidence = not each.is_seen, each.trace.alike, not each.feeds, not _can_differ(each)
    return *by_evidence, each.bases == ["rank"], distance, each.frame.key
