"""Chooses the branches of the job's source at which its ranks could have diverged, and counts their ways there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...deadline import each_within, stop_if_cancelled
from ...libraries import SET_UP_NAMES, users
from ...model.base import Frame, Source, Stack
from ...model.branches import Ways
from ...model.processes import Process
from . import release_sites
from .branch_counts import ways_at
from .outline import BranchNode, Outline
from .reader import DEADLINE_S, SourceReader

MOST_FILES = 24
MOST_BRANCHES = 200


@dataclass
class _Wanted:
    """Holds a source file's line numbers where ranks are or called collectives, and of the `if`s and loops reached."""

    lines: set[int]
    reached: set[int]
    telling: set[int]  # of those that feed one of `lines`, or where a way was taken once, or not by all processes

    def priority(self, point: BranchNode) -> tuple[bool, ...] | None:
        if any(point.branch.side(line) for line in self.lines) or point.line in self.telling:
            return ()
        if point.branch.effect == "output" or (point.branch.is_loop and point.branch.effect != "collective"):
            return None
        return point.line not in self.reached, point.branch.effect != "collective"


class BranchReader:
    def __init__(self, source: SourceReader) -> None:
        self._source = source
        self._outlines: dict[str, Outline | None] = {}

    def add_ways(self, process: Process, runs: Mapping[str, Mapping[int, int]]) -> None:
        """Record in a process how often it entered and skipped each `if` or loop, from the line counts in `runs`."""
        stacks = (process.last_stack, *(thread.stack for thread in process.threads))
        here = [frame for stack in stacks for frame in users(stack)]
        for file, outline in self._read([*(frame.file for frame in here if frame.file in runs), *runs]).items():
            ways: list[Ways] = []
            for point in outline.points.values():
                same = (each for each in here if (each.file, each.function) == (file, point.branch.function))
                at = next((each.line for each in same if point.span[0] <= each.line <= point.span[1]), 0)
                ways += filter(None, [ways_at(point, runs[file], at)])
            if ways:
                process.ways = {**process.ways, file: tuple(ways[:MOST_BRANCHES])}

    def sources(self, processes: Sequence[Process]) -> dict[str, Source]:
        """Return source text and analysis, by location, for the `if`s, loops and calls that these processes reached."""
        wanted = _wanted([each for each in processes if each.rank is not None or each.ways or each.errors])
        outlines = self._read(wanted)
        for file, outline in outlines.items():
            wanted[file].telling.update(each for line in wanted[file].lines for each in outline.feeders(line)[:3])
        ranked = [
            (priority, file, point.line)
            for file, outline in outlines.items()
            for point in outline.points.values()
            if (priority := wanted[file].priority(point)) is not None
        ]
        facts: dict[Frame, dict[str, object]] = defaultdict(dict)
        for file, outline in outlines.items():
            for line in wanted[file].lines:
                facts[Frame(file, line)] |= {
                    "fed_by": outline.feeders(line),
                    "rank_condition": outline.rank_condition(line),
                }
            for line, name in outline.calls_of(SET_UP_NAMES):
                facts[Frame(file, line)]["sets_up"] = name
        for _, file, line in sorted(ranked)[:MOST_BRANCHES]:
            branch, feeders = outlines[file].describe(outlines[file].points[line])
            facts[Frame(file, line)] |= {"branch": branch, "fed_by": feeders}
            facts.setdefault(Frame(file, branch.exit_line or line), {})
        for frame, more in release_sites.facts(processes, self._read).items():
            facts[frame] |= more
        self._outlines.clear()  # syntax trees are large
        return {frame.key: replace(line.source, **facts[frame]) for frame, line in self._source.read(facts).items()}

    def _read(self, files: Iterable[str]) -> dict[str, Outline]:
        chosen = list(dict.fromkeys(files))[:MOST_FILES]
        for file in chosen:
            if file not in self._outlines:
                stop_if_cancelled()
                found = each_within(DEADLINE_S, self._outline, [file])
                self._outlines[file] = found.get(file)
                if not found:  # its file system may be stuck
                    break
        return {file: outline for file in chosen if (outline := self._outlines.get(file))}

    def _outline(self, file: str) -> Outline | None:
        parsed = self._source.parse(file)
        try:
            return Outline(parsed[0]) if parsed else None
        except RecursionError:
            return None


def _wanted(processes: list[Process]) -> dict[str, _Wanted]:
    wanted: dict[str, _Wanted] = defaultdict(lambda: _Wanted(set(), set(), set()))
    for frame in (frame for process in processes for stack in _stacks(process) for frame in users(stack)):
        wanted[frame.file].lines.add(frame.line)
    taken: dict[tuple[str, int], tuple[bool, bool]] = {}
    for file, ways in ((file, each) for process in processes for file, own in process.ways.items() for each in own):
        wanted[file].reached.add(ways.line)
        both = bool(ways.entered), bool(ways.passed)
        if taken.setdefault((file, ways.line), both) != both or (all(both) and 1 in (ways.entered, ways.passed)):
            wanted[file].telling.add(ways.line)
    return wanted


def _stacks(process: Process) -> Iterator[Stack]:
    yield from (process.last_stack, process.origin, *(error.stack for error in process.errors))
    yield process.exit.called_at if process.exit else ()
    yield from (stack for thread in process.threads for stack in (thread.stack, thread.origin))
    yield from (stack for past in process.ended_threads for stack in (past.stack, past.origin))
    for membership in process.memberships:
        yield from (operation.stack for operation in membership.pending)
        yield from (site.stack for site in (membership.history.sites if membership.history else ()))
    yield from (loader.iterated for loader in (process.progress.loaders if process.progress else ()))
