"""The branches that could have parted the ranks, the likeliest first. As with findings, a grade is never outweighed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

from ...libraries import call_on, users
from ...model.base import Frame, Stack
from ...model.branches import Basis, Branch, Side
from ...model.processes import Process
from ..job import JobIndex
from . import traces
from .histories import Difference
from .rank_groups import RankGroup
from .traces import USUAL_TIMES, BranchTrace

MOST_COMPARED = 128  # processes of one party


class Suspicion(IntEnum):
    SEEN_AT_THE_CALL = auto()  # ranks went different ways at a branch that decides one of the differing calls
    SEEN_UPSTREAM = auto()  # a rank strayed from its habit at one that feeds such a branch, or decides another call
    BY_THE_SOURCE = (
        auto()
    )  # it decides one of those calls and not the other, on something that each rank has its own of
    SEEN_ONCE = auto()  # one rank once went a way that no other did, and that changed something
    SEEN_ALWAYS = auto()  # ranks always go different ways there, and that bears on a collective
    BY_POSITION = auto()  # it decides one of the calls, and nothing says that it is the same on all ranks
    ONLY_APPARENT = auto()  # the ranks are on different sides of it, though it should be the same on all
    BY_ITS_TEST = auto()  # it makes some other collective depend on something that each rank has its own of
    POSSIBLE = auto()  # worth a look, and no more
    CLEARED = auto()


@dataclass(frozen=True)
class CallSite:
    """Where some ranks are, or what they issued at the first difference."""

    processes: Sequence[Process]
    stack: Stack
    is_first_difference: bool = False


@dataclass(eq=False)
class Suspect:
    frame: Frame
    branch: Branch
    trace: BranchTrace
    sides: list[tuple[CallSite, Side | None]]
    feeds: bool = False  # it decides whether something is set that one of the calls, or a branch above one, reads

    @cached_property
    def bases(self) -> list[Basis]:
        return [each.basis for each in self.branch.inputs]

    @property
    def is_uniform(self) -> bool:
        return self.bases[:1] in (["fixed"], ["agreed"])

    @property
    def is_local(self) -> bool:
        """Whether it is shown to read something that each rank has its own of."""
        return bool(self.bases) and not self.is_uniform and self.bases != ["unknown"]

    @cached_property
    def decided(self) -> list[CallSite]:
        return [call for call, side in self.sides if side]

    @property
    def is_near(self) -> bool:
        """Whether it is in a function that one of the calls was made from."""
        here = (self.frame.file, self.frame.function)
        return any((frame.file, frame.function) == here for call, _ in self.sides for frame in users(call.stack))

    @cached_property
    def is_shared(self) -> bool:
        """Whether it is in a function that all the ranks are still in."""
        here = (self.frame.file, self.frame.function)
        return all(any((frame.file, frame.function) == here for frame in call.stack) for call, _ in self.sides)

    def separates(self, first: bool) -> bool:
        return len({side for call, side in self.sides if call.is_first_difference == first}) > 1

    @cached_property
    def is_between(self) -> bool:
        """Whether the ranks are, or were, on different sides of it in a way that it could have caused."""
        return self.in_both_arms or (not self.branch.balanced and (self.separates(True) or self.separates(False)))

    @cached_property
    def in_both_arms(self) -> bool:
        return not self.branch.is_loop and {"inside", "otherwise"} <= {side for _, side in self.sides}

    @property
    def is_seen(self) -> bool:
        """Whether some ranks went a way there that others never did, other than by design or by being further on."""
        differs = bool(self.trace.takers and self.trace.others) and not self.is_uniform
        return differs and (self.in_both_arms or not (self.branch.balanced and self.trace.steady))

    @property
    def took_rare_path(self) -> bool:
        """Whether a rank left its own usual way."""
        return bool(self.trace.takers) and not self.trace.steady and not self.is_uniform

    @property
    def is_open(self) -> bool:
        """Whether neither its test nor what the ranks did there speaks against it."""
        return not ((self.trace.alike and not self.trace.brief) or self.is_uniform)

    @property
    def bears_on_a_call(self) -> bool:
        return self.feeds or (self.branch.effect == "collective" and not self.branch.balanced)

    @cached_property
    def inferred_ways(self) -> dict[bool, list[Process]]:
        """Those that entered it and those that did not, by the side that their calls are on. Empty if that is one."""
        first = self.separates(first=True)
        sides = [(call, side) for call, side in self.sides if call.is_first_difference == first]
        exits_inside = self.branch.side(self.branch.exit_line) == "inside"
        entered: dict[Side | None, bool] = {"inside": True, "otherwise": False, "beyond": not exits_inside}
        entered[None] = not next((entered[side] for _, side in sides if side), True)
        ways = {
            way: [p for call, side in sides if entered[side] == way for p in call.processes] for way in (True, False)
        }
        return ways if all(ways.values()) else {}

    @property
    def outliers(self) -> Sequence[Process]:
        """Those that went the unusual way, where that is known: against their own habit, out by an early exit, or to
        a call of their own under a test on the rank.
        """
        if self.is_seen and self.took_rare_path:
            return self.trace.takers
        leaves = self.branch.exit and self.branch.side(self.branch.exit_line) == "inside"
        calls_alone = self.bases == ["rank"] and self.separates(first=True) and not self.branch.otherwise
        return (
            self.inferred_ways.get(True, ())
            if (leaves or calls_alone) and self.grade <= Suspicion.BY_THE_SOURCE
            else ()
        )

    @cached_property
    def grade(self) -> Suspicion:
        return next((grade for grade, test in _TESTS.items() if test(self)), Suspicion.CLEARED)


def _walks_data(each: Suspect) -> bool:
    """Nearly every hang is inside a `for` over the data, so that says little by itself."""
    return each.branch.kind == "for" and not {"keys", "files", "rank"} & set(each.bases)


def _guards_main(each: Suspect) -> bool:
    """A rank that has finished is no longer inside `if __name__ == "__main__"`, but it was."""
    return [read.name for read in each.branch.inputs] == ["__name__"]


def _is_seen_at_the_call(each: Suspect) -> bool:
    """A helper in which ranks have gone their own ways many times may well be meant so."""
    is_habit = each.trace.steady and each.trace.times not in range(USUAL_TIMES) and not each.is_shared
    return each.is_seen and not is_habit and bool(each.is_between or (each.decided and each.took_rare_path))


def _by_position(each: Suspect) -> bool:
    skips_both = bool(each.decided) and each.is_local and (bool(each.branch.exit) or "keys" in each.bases)
    ended_one = each.branch.exit == "exit" and each.is_local and any(not call.stack for call, _ in each.sides)
    return each.is_open and (each.is_between or skips_both or ended_one)


def _by_its_test(each: Suspect) -> bool:
    """Not where all ranks are seen in one call, which can fail by its arguments alone."""
    places = {(users(call.stack), call_on(call.stack)) for call, _ in each.sides}
    in_one_call = len(places) == 1 < sum(len(call.processes) for call, _ in each.sides)
    steers = each.branch.effect == "collective" and not each.branch.balanced
    steers = steers and (not each.branch.is_loop or "keys" in each.bases)
    return each.is_open and each.is_local and steers and not in_one_call


def _is_possible(each: Suspect) -> bool:
    unseen = each.is_open and (each.is_local or not each.bases) and each.bears_on_a_call and not each.branch.is_loop
    return unseen or ((each.is_seen or each.took_rare_path) and each.branch.effect != "output")


_TESTS: dict[Suspicion, Callable[[Suspect], object]] = {
    Suspicion.SEEN_AT_THE_CALL: _is_seen_at_the_call,
    Suspicion.SEEN_UPSTREAM: lambda each: (
        each.took_rare_path
        and (each.bears_on_a_call or each.decided)
        and (each.is_seen or not (each.trace.others or each.trace.by_all))
    ),
    Suspicion.BY_THE_SOURCE: lambda each: each.is_open and each.is_between and each.is_local and not _walks_data(each),
    Suspicion.SEEN_ONCE: lambda each: (
        each.is_seen and each.took_rare_path and each.trace.times < 2 and each.branch.effect != "output"
    ),
    Suspicion.SEEN_ALWAYS: lambda each: each.is_seen and each.bears_on_a_call,
    Suspicion.BY_POSITION: _by_position,
    Suspicion.ONLY_APPARENT: lambda each: each.is_between and not (each.trace.alike or _guards_main(each)),
    Suspicion.BY_ITS_TEST: _by_its_test,
    Suspicion.POSSIBLE: _is_possible,
}


def all_branches(job: JobIndex, processes: Sequence[Process], calls: Sequence[CallSite]) -> list[Suspect]:
    """Each branch in the evidence, with the ways that these processes went and the sides that the calls are on."""
    branches = {key: source.branch for key, source in job.evidence.sources.items() if source.branch}
    ways = traces.ways_by_branch(processes if branches else ())
    found = []
    for key, branch in branches.items():
        file, _, line = key.rpartition(":")
        frame = Frame(file, int(line), branch.function)
        seen = ways.get((file, frame.line), [])
        trace = traces.of_loop(frame, processes) if branch.is_loop else traces.of_branch(seen, len(processes))
        found.append(Suspect(frame, branch, trace, [(call, _side(file, branch, call.stack)) for call in calls]))
    return found


def compared(groups: Sequence[RankGroup]) -> list[Process]:
    return [process for group in groups for process in group.processes[:MOST_COMPARED]]


def suspects(job: JobIndex, groups: Sequence[RankGroup], difference: Difference | None) -> list[Suspect]:
    calls = [CallSite(group.processes, site.stack, True) for group, site in (difference.calls if difference else ())]
    calls += [CallSite(group.processes, group.stack) for group in groups if group.placed]
    found = all_branches(job, compared(groups), calls)
    readers = [frame for call in calls for frame in users(call.stack)[:1]]
    readers += [each.frame for each in found if each.is_between or (each.decided and each.branch.is_loop)]
    feeders = {(frame.file, line) for frame in readers for line in job.source(frame).fed_by}
    for each in found:
        each.feeds = (each.frame.file, each.frame.line) in feeders
    return sorted((each for each in found if each.grade < Suspicion.CLEARED), key=_order)


def _side(file: str, branch: Branch, stack: Iterable[Frame]) -> Side | None:
    return next((side for frame in stack if frame.file == file and (side := branch.side(frame.line))), None)


def _order(each: Suspect) -> tuple[object, ...]:
    """Within a grade: the rarer way, the earlier difference, the better reason, and then the nearer to its call."""
    return (
        each.grade,
        _walks_data(each),
        each.trace.alike,
        not each.took_rare_path,
        each.took_rare_path and each.trace.times > 1,
        not each.separates(first=True),
        not each.is_between,
        not (each.is_local or each.branch.kind == "except"),
        not (each.is_between and each.is_shared),
        not each.feeds,
        not each.is_near,
        min((_distance(each, call.stack) for call in each.decided), default=(0, 0)),
        each.frame.key,
    )


def _distance(each: Suspect, stack: Stack) -> tuple[int, int]:
    frames = enumerate(users(stack))
    near = ((depth, abs(f.line - each.frame.line)) for depth, f in frames if _side(each.frame.file, each.branch, [f]))
    return next(near, (len(stack), 0))
