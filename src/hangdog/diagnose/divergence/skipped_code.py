"""Finds the branch that may have led to trouble with a cause of its own, such as an exception or an empty queue.

An early exit, a skipped statement or a silent handler often does its harm somewhere else, and later.
"""

import re
from collections.abc import Iterable, Sequence

from ...libraries import c10d, users
from ...model.base import Frame, Stack
from ...model.branches import Side
from ...model.processes import Process
from ...model.report import Finding
from ..job import JobIndex
from ..proof.waits.members import called
from ..wording.names import distinct, location
from .branches import all_branches
from .describe import seen_way
from .suspects import Suspect

_LACKS_A_VALUE = re.compile(r"^(UnboundLocal|Name|Attribute|Key|Index|ZeroDivision)Error|\bNone(Type)?\b")


def add_skipped_code(job: JobIndex, finding: Finding, processes: Sequence[Process]) -> None:
    """Add to a finding's locations the `if` or `except` that most likely skipped code and so led to the failure.

    It comes first if it can explain an exception that tells of something left undone. Otherwise it comes second if a
    blamed process was seen to take it, and else last.
    """
    failure, known = _Failure(job, finding, processes), finding.locations
    branches = [each for each in all_branches(job, processes, []) if not each.branch.is_loop]
    for each in branches:
        reader = failure.reader_of(each)
        each.feeds = bool(reader and each.branch.side(reader.line) in (None, "beyond"))
    seen = {each: seen_way(each) for each in branches if failure.was_taken_once(each)}
    guesses = (each for each in branches if each.is_open and (not seen or failure.withholds_its_value(each)))
    notes = {each: note for each in guesses if (note := failure.could_skip(each))} | seen
    if best := min(notes, key=failure.order, default=None):
        before = 0 if failure.is_explained_by(best) else 1 if best in seen else len(known)
        finding.locations = distinct([*known[:before], location(job, best.frame, notes[best]), *known])


class _Failure:
    """Weighs branches against a finding's lines, and against the exception of the first process that it blames."""

    def __init__(self, job: JobIndex, finding: Finding, processes: Sequence[Process]) -> None:
        self._job = job
        self._culprits = [process for each in finding.processes if (process := job.processes.get(each.key))]
        raisers = processes if finding.cause == "rank-exception" else []  # None is blamed if all raised the same.
        first = self._culprits[:1] or raisers[:1]
        error = next((each for process in first for each in process.errors if each.kind == "uncaught"), None)
        self._text, self._stack = (error.text, error.stack) if error else ("", ())
        self._among_ranks = any(code.on(self._stack[:1]) for code in (c10d.DISTRIBUTED, c10d.DDP))
        self._lines = [Frame(each.file, each.line, each.function) for each in finding.locations]
        self._lines += [frame for process in first for frame in users(process.last_stack)]
        self._readers = {(each.file, line): each for each in self._lines[::-1] for line in job.source(each).fed_by}
        self._unfinished = [frame for each in processes for frame in _left_behind(each.last_stack, self._stack)]
        # A barrier under a test on the rank is mostly there to let one rank go first.
        stacks = (each.last_stack for each in processes)
        waiting = (each for each in stacks if called(each) not in (None, "barrier") or c10d.JOINING.on(each))
        self._in_a_collective = [frame for stack in waiting if stack != self._stack for frame in users(stack)]

    def reader_of(self, each: Suspect) -> Frame | None:
        return self._readers.get((each.frame.file, each.frame.line))

    def was_taken_once(self, each: Suspect) -> bool:
        by_a_culprit = not self._culprits or not set(map(id, self._culprits)).isdisjoint(map(id, each.trace.takers))
        matters = each.branch.effect != "output" and (each.feeds or each.branch.exit or _can_differ(each))
        return bool(each.took_rare_path and each.trace.times < 2 and by_a_culprit and matters)

    def could_skip(self, each: Suspect) -> str | None:
        """Return a note on how an `if` or `except` can have led to the failure, or None if it cannot."""
        branch, frame, reader = each.branch, each.frame, self.reader_of(each)
        if reader and each.feeds and (_can_differ(each) or branch.exit == "return"):
            return f"this decides what line {reader.line} reads"
        # A framework's exception names the hook that returned None.
        is_named = any(f"`{frame.function}`" in error.message for one in self._culprits for error in one.errors)
        if not (_can_differ(each) or (is_named and branch.exit == "return")):
            return None
        if branch.gives_none and "None" in self._text:
            return f"this can make `{frame.function}` return None"
        stacks = [thread.stack for first in self._culprits[:1] for thread in first.threads]
        stacks += [past.stack for first in self._culprits[:1] for past in first.ended_threads]
        was_run = any((own.file, own.function) == (frame.file, frame.function) for stack in stacks for own in stack)
        if is_named or self._skips_a_peers_line(each) or (was_run and (branch.exit or branch.kind == "except")):
            return "this can skip the code after it"
        return "this can skip a call that all ranks must make" if self._among_ranks and each.steers else None

    def _skips_a_peers_line(self, each: Suspect) -> bool:
        """Return whether a branch can skip the line at which another rank is, and which the culprit is past."""
        branch, own = each.branch, self._stack

        def sides(frames: Iterable[Frame]) -> set[Side | None]:
            return {branch.side(frame.line) for frame in frames if frame.file == each.frame.file} - {None}

        raised_in_test = any(f.file == each.frame.file and each.frame.line <= f.line < branch.inside[0] for f in own)
        is_passed_by = branch.kind == "if" and not (branch.balanced or sides(own) or raised_in_test)
        holds_a_peer = is_passed_by and "inside" in sides(self._in_a_collective)
        return holds_a_peer or ("otherwise" if branch.kind == "except" else "beyond") in sides(self._unfinished)

    def is_explained_by(self, each: Suspect) -> bool:
        """Return whether a branch can have skipped what the exception misses: a value, or a call to the other ranks."""
        if not (self._among_ranks or _LACKS_A_VALUE.search(self._text)):
            return False
        skips_it = (self._among_ranks and each.bears_on_a_call) or self._skips_a_peers_line(each)
        return each.took_rare_path or self.withholds_its_value(each) or (_can_differ(each) and skips_it)

    def withholds_its_value(self, each: Suspect) -> bool:
        """Return whether the exception misses a value that this branch can keep from the line that raised it."""
        feeds_it = each.feeds and self.reader_of(each) == next(iter(users(self._stack)), None)
        gives_none = each.branch.gives_none and "None" in self._text
        return bool(_LACKS_A_VALUE.search(self._text)) and _can_differ(each) and (feeds_it or gives_none)

    def order(self, each: Suspect) -> tuple[object, ...]:
        """Return a key that sorts branches by how likely each is to have caused the failure.

        A test of the rank alone sorts late, since it is mostly there by design.
        """
        here, reader, lines = each.frame, self.reader_of(each) if each.feeds else None, self._lines
        is_close = (line == reader or (line.file, line.function) == (here.file, here.function) for line in lines)
        depth = next((index for index, close in enumerate(is_close) if close), len(lines))
        distance = min((abs(line.line - here.line) for line in lines if line.file == here.file), default=float("inf"))
        by_evidence = (
            not each.is_seen,
            not self.is_explained_by(each),
            each.trace.alike,
            not self._skips_a_peers_line(each),
        )
        by_place = not self.withholds_its_value(each), not each.took_rare_path, not _can_differ(each), depth
        feeders = self._job.source(reader).fed_by if reader and self.withholds_its_value(each) else ()
        return (
            *by_evidence,
            *by_place,
            not any(f"'{name}'" in self._text for name in each.branch.binds if feeders),
            not each.branch.gives_none,
            not (feeders and each.bases == ["rank"]),  # That withholds the value from some rank for certain.
            feeders.index(here.line) if feeders else 0,
            not each.feeds,
            each.bases == ["rank"],
            distance,
            here.key,
        )


def _can_differ(each: Suspect) -> bool:
    return each.is_local or (each.branch.kind == "except" and not each.branch.over_data)


def _left_behind(stack: Stack, ahead: Stack) -> Stack:
    """Return the frames of `stack` inside a call that the stack `ahead` has got past."""
    own = users(stack)
    for depth, (mine, theirs) in enumerate(zip(own[::-1], users(ahead)[::-1], strict=False)):
        if mine != theirs:
            is_behind = (mine.file, mine.function) == (theirs.file, theirs.function) and mine.line < theirs.line
            return own[: len(own) - depth - 1] if is_behind else ()
    return ()
