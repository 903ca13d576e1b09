"""Gathers what is known of each branch in the job's source: where the ranks stand to it, and the ways they went."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...libraries import library_of, torch_core, users
from ...libraries.paths import installed_path
from ...model.base import Frame, Stack
from ...model.branches import Branch
from ...model.processes import Process
from ..job import JobIndex
from ..proof.waits.members import called
from . import known_ways, traces
from .histories import Difference
from .rank_groups import RankGroup
from .suspects import CollectiveSite, Suspect, Suspicion, likeliest_first, side_of

MOST_COMPARED = 128  # processes of one group of ranks


def all_branches(job: JobIndex, processes: Sequence[Process], calls: Sequence[CollectiveSite]) -> list[Suspect]:
    """Return each `if`, loop and `except` read from the job's source, with the arms that `processes` took there.

    Each also records in which of its arms each of `calls` lies.
    """
    branches = dict(_own_branches(job))
    ways, exits = traces.ways_by_branch(processes if branches else ()), known_ways.exits_by_branch(branches, processes)
    found, sites = [], {stack for each in processes for stack in _call_sites(each)}
    sites |= {call.stack for call in calls if called(call.stack) is not None}
    issued = _lines_by_file(sites)
    trained = _lines_by_file(stack for stack in sites if torch_core.BACKWARD.on(stack))
    for frame, branch in branches.items():
        file, seen = frame.file, ways.get((frame.file, frame.line), [])
        if branch.kind == "except":
            seen = known_ways.at_handler(frame, branch, seen, processes)
        trace = traces.of_loop(frame, processes) if branch.is_loop else traces.of_branch(seen, len(processes))
        sides = [(call, side_of(file, branch, call.stack)) for call in calls]
        hosts, trains = (any(map(branch.side, lines[file])) for lines in (issued, trained))
        found.append(Suspect(frame, branch, trace, sides, hosts=hosts, trains=trains, exited=exits.get(frame, ())))
    innermost = {(each.frame.file, each.branch.exit_line): each for each in sorted(found, key=lambda e: e.frame.line)}
    for each in found:
        if each.branch.exit and (inner := innermost[each.frame.file, each.branch.exit_line]) is not each:
            each.last_test = inner
    return [each for each in found if not _none_left_by_it(job, each, processes)]


def _own_branches(job: JobIndex) -> Iterator[tuple[Frame, Branch]]:
    """Yield the branches that were read, bar a framework's own, which only follow what the user gave it."""
    for key, source in job.evidence.sources.items():
        file, _, line = key.rpartition(":")
        if source.branch and not (installed_path(file) and library_of(file)):
            yield Frame(file, int(line), source.branch.function), source.branch


def _call_sites(process: Process) -> list[Stack]:
    return [site.stack for each in process.memberships if each.history for site in each.history.sites]


def _lines_by_file(stacks: Iterable[Stack]) -> dict[str, set[int]]:
    lines = defaultdict(set)
    for frame in (frame for stack in stacks for frame in stack):
        lines[frame.file].add(frame.line)
    return lines


def _none_left_by_it(job: JobIndex, each: Suspect, processes: Sequence[Process]) -> bool:
    """Return whether the ranks that stand outside what an early exit skips were there before, or have yet to come.

    The exit must be one that runs once: no loop leads to it, and it tests only the rank or stands before the training.
    """

    def is_beyond(frame: Frame) -> bool:
        return frame.file == each.frame.file and each.branch.side(frame.line) == "beyond"

    def once_beyond(stack: Stack) -> bool:
        callers = (stack[depth + 1 :] for depth, frame in enumerate(stack) if is_beyond(frame))
        return any(not any(job.source(frame).loops for frame in outer) for outer in callers)

    def got_past(process: Process) -> bool:
        stacks = [loader.iterated for loader in (process.progress.loaders if process.progress else ())]
        return any(map(once_beyond, [*stacks, *(_call_sites(process) if each.bases == ["rank"] else ())]))

    def is_yet_to_come(stack: Stack) -> bool:
        here = (each.frame.file, each.frame.function)
        depth = next((n for n, frame in enumerate(stack) if (frame.file, frame.function) == here), None)
        is_before = depth is not None and stack[depth].line < each.frame.line
        return is_before and not any(job.source(frame).loops for frame in stack[depth:])

    is_known = each.took_rare_path or each.exited
    if not (each.decided and each.only_exits) or is_known or job.source(each.frame).loops:
        return False
    if (outside := [call.stack for call, side in each.sides if not side]) and all(map(is_yet_to_come, outside)):
        return True
    beyond = {id(process) for call, side in each.sides if side for process in call.processes}
    rest = [call.processes[0] for call, side in each.sides if not side] or [p for p in processes if id(p) not in beyond]
    return bool(rest) and all(map(got_past, rest))


def compared(groups: Sequence[RankGroup]) -> list[Process]:
    return [process for group in groups for process in group.processes[:MOST_COMPARED]]


def find_suspects(job: JobIndex, groups: Sequence[RankGroup], difference: Difference | None) -> list[Suspect]:
    calls = [
        CollectiveSite(group.processes, site.stack, True) for group, site in (difference.calls if difference else ())
    ]
    calls += [CollectiveSite(group.processes, group.stack, lead=group.lead) for group in groups if group.placed]
    found = all_branches(job, compared(groups), calls)
    readers = [frame for call in calls for frame in users(call.stack)[:1]]
    deciding = (each for each in found if each.decided and (each.branch.is_loop or each.trace.differs))
    readers += [each.frame for each in (*deciding, *(each for each in found if each.is_between))]
    feeders = {(frame.file, line) for frame in readers for line in job.source(frame).fed_by}
    for each in found:
        each.feeds = (each.frame.file, each.frame.line) in feeders
    for leaving in (each for each in found if each.branch.exit and each.is_seen and each.took_rare_path):
        for each in (each for each in found if each is not leaving and each.trace.differs):
            is_skipped = side_of(leaving.frame.file, leaving.branch, [each.frame]) == "beyond"
            is_later = each.frame.line > leaving.frame.line
            each.is_overtaken |= is_skipped and is_later and each.trace.others == leaving.trace.takers
    return sorted((each for each in found if each.grade < Suspicion.CLEARED), key=likeliest_first)
