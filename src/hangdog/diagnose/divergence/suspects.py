"""Ranks the branches at which the ranks could have diverged. As with findings, a grade is never outweighed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

from ...libraries import call_on, users
from ...model.base import Frame, Stack
from ...model.branches import Basis, Branch, Side
from ...model.processes import Process
from .traces import USUAL_TIMES, BranchTrace


class Suspicion(IntEnum):
    """How strongly the evidence says that ranks took different paths at an `if` or loop, with the strongest first."""

    SEEN_AT_THE_CALL = auto()  # Ranks went different ways at a branch that decides one of the differing calls.
    SEEN_UPSTREAM = auto()  # A rank left its usual way at one that feeds such a branch, or decides another call.
    BY_THE_SOURCE = auto()  # It decides one of those calls and not the other, on a value that differs by rank.
    SEEN_ELSEWHERE = auto()  # Ranks went different ways at some other branch that changes state.
    INFERRED = auto()  # Only where the ranks stand, or only what it tests, speaks for it.
    POSSIBLE = auto()  # It is worth a look, but is never named as the place where the ranks diverged.
    CLEARED = auto()


@dataclass(frozen=True)
class CollectiveSite:
    """The stack at which some ranks have stopped, or from which they issued the first differing collective."""

    processes: Sequence[Process]
    stack: Stack
    is_first_difference: bool = False
    lead: int = 0  # in collectives, over other ranks that wait on the same line


@dataclass(eq=False)
class Suspect:
    frame: Frame
    branch: Branch
    trace: BranchTrace
    sides: list[tuple[CollectiveSite, Side | None]]
    feeds: bool = False  # it decides whether something is set that one of the calls, or a branch above one, reads
    hosts: bool = False  # some rank is known to have issued a collective from a line that it can skip
    trains: bool = False  # and one of those was in a backward pass
    exited: Sequence[Process] = ()  # the ranks that called `sys.exit` under it, where others did not
    is_overtaken: bool = False  # the ranks that did not go its rare way were seen to skip it, by an early exit
    last_test: "Suspect | None" = None  # a branch inside it that its early exit is under too

    @cached_property
    def bases(self) -> list[Basis]:
        return [each.basis for each in self.branch.inputs]

    @property
    def is_uniform(self) -> bool:
        return self.bases[:1] in (["fixed"], ["agreed"])

    @property
    def is_local(self) -> bool:
        """Return whether the condition of this `if` or loop reads a value that can differ between ranks."""
        return bool(self.bases) and not self.is_uniform and self.bases != ["unknown"]

    @cached_property
    def decided(self) -> list[CollectiveSite]:
        return [call for call, side in self.sides if side]

    @property
    def only_exits(self) -> bool:
        """Return whether no rank's call is in an arm of this branch, so that only its early exit can matter."""
        return {side for _, side in self.sides} <= {"beyond", None}

    @property
    def is_near(self) -> bool:
        """Return whether this `if` or loop is in a function on the stack of one of the ranks' collective calls."""
        here = (self.frame.file, self.frame.function)
        return any((frame.file, frame.function) == here for call, _ in self.sides for frame in users(call.stack))

    @cached_property
    def is_shared(self) -> bool:
        """Return whether this `if` or loop is in a function that is on every rank's stack."""
        here = (self.frame.file, self.frame.function)
        return all(any((frame.file, frame.function) == here for frame in call.stack) for call, _ in self.sides)

    def separates(self, first: bool) -> bool:
        return len({side for call, side in self.sides if call.is_first_difference == first}) > 1

    @cached_property
    def is_between(self) -> bool:
        """Return whether the ranks' stacks lie on different sides of this `if` or loop, so it may have split them."""
        apart = self.separates(True) or self.separates(False) or self.holds_uneven_calls
        return self.in_both_arms or (not self.branch.balanced and apart)

    @property
    def holds_uneven_calls(self) -> bool:
        """Return whether this is an `if` around a line on which some ranks have made more collectives than others."""
        return self.branch.kind == "if" and len({call.lead for call, side in self.sides if side == "inside"}) > 1

    @cached_property
    def in_both_arms(self) -> bool:
        return not self.branch.is_loop and {"inside", "otherwise"} <= {side for _, side in self.sides}

    @property
    def is_seen(self) -> bool:
        """Return whether some ranks took an arm of this `if` or loop that others never did, and not by design."""
        differs = self.trace.differs and not self.is_uniform
        return differs and (self.in_both_arms or not (self.branch.balanced and self.trace.steady))

    @property
    def took_rare_path(self) -> bool:
        """Return whether a rank that usually takes one arm of this `if` was seen to take the other."""
        trace = self.trace
        is_role = self.bases == ["rank"] and not trace.mixed and trace.times != 1
        ends_a_pass = self.branch.over_data and not trace.others
        return bool(trace.takers) and not (trace.steady or self.is_uniform or is_role or ends_a_pass)

    @property
    def is_open(self) -> bool:
        """Return whether ranks may have differed at this `if` or loop, given its condition and its run counts."""
        return not ((self.trace.alike and not self.trace.brief) or self.is_uniform)

    @property
    def bears_on_a_call(self) -> bool:
        return self.feeds or self.steers

    @property
    def steers(self) -> bool:
        """Return whether one way through this branch makes a collective call, by the source or by the histories."""
        return (self.hosts or self.branch.effect == "collective") and not self.branch.balanced

    @property
    def governs_a_call(self) -> bool:
        """Return whether this branch can decide if a collective is made, as an exception that is caught later can."""
        return bool(self.decided or self.exited) or self.bears_on_a_call or self.branch.exit == "raise"

    @cached_property
    def inferred_ways(self) -> dict[bool, list[Process]]:
        """Return the ranks that entered this `if` or loop (key True) and the rest (False), judged by their stacks."""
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
        """Return the ranks that took the unusual path at this `if` or loop, or nothing if that is not known.

        Unusual means the arm that a rank seldom takes, an early exit, or a call under a test such as `if rank == 0`.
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
        return _suspicion(self)


def _walks_data(each: Suspect) -> bool:
    """Return whether a statement is a loop over the data. Nearly every hang is inside one, so that says little."""
    is_over_data = each.branch.kind == "for" or each.branch.over_data or (each.branch.kind == "while" and each.trains)
    return is_over_data and not {"keys", "files", "rank"} & set(each.bases)


def _suspicion(each: Suspect) -> Suspicion:
    trace, is_rare, changes_state = each.trace, each.took_rare_path, each.branch.effect != "output"
    # A rank may wait for its GPU under `if rank == 0`, though the histories show that no call is made there.
    has_histories = any(call.is_first_difference for call, _ in each.sides)
    if has_histories and each.bases == ["rank"] and each.decided and not (is_rare or each.hosts or each.branch.exit):
        return Suspicion.POSSIBLE
    # A helper in which ranks have gone their own ways many times may well be meant so.
    is_habit = trace.steady and trace.times not in range(USUAL_TIMES) and not each.is_shared
    if (
        each.is_seen
        and not (is_habit or _is_decided_further_in(each))
        and (each.is_between or (each.decided and is_rare))
    ):
        return Suspicion.SEEN_AT_THE_CALL
    if is_rare and (each.bears_on_a_call or each.decided) and (each.is_seen or not (trace.others or trace.by_all)):
        return Suspicion.SEEN_UPSTREAM
    if each.exited and not each.is_uniform:
        return Suspicion.SEEN_UPSTREAM
    if each.is_open and each.is_between and each.is_local and not _walks_data(each):
        return Suspicion.BY_THE_SOURCE
    if each.is_seen and (each.bears_on_a_call or (is_rare and trace.times < 2 and changes_state)):
        return Suspicion.SEEN_ELSEWHERE
    # A rank that has finished is no longer inside `if __name__ == "__main__"`, but it was.
    went_one_way = trace.alike or trace.by_all or each.branch.guards_main
    if (each.is_between and (each.is_open or not went_one_way)) or _may_skip_a_call(each):
        return Suspicion.INFERRED
    unseen = each.is_open and (each.is_local or not each.bases) and each.bears_on_a_call and not each.branch.is_loop
    return Suspicion.POSSIBLE if unseen or ((each.is_seen or is_rare) and changes_state) else Suspicion.CLEARED


def _may_skip_a_call(each: Suspect) -> bool:
    """Return whether an `if` or loop tests a per-rank value, and can skip a collective or make a rank exit."""
    branch, over_keys = each.branch, "keys" in each.bases
    skips_both = each.decided and (branch.exit or over_keys)
    ended_one = branch.exit == "exit" and any(not call.stack for call, _ in each.sides)
    # A call that all ranks are seen in can fail by its arguments alone.
    places = {(users(call.stack), call_on(call.stack)) for call, _ in each.sides}
    in_one_call = len(places) == 1 < sum(len(call.processes) for call, _ in each.sides)
    steers = each.steers and not in_one_call and (over_keys or not branch.is_loop)
    return each.is_open and each.is_local and bool(skips_both or ended_one or steers)


def side_of(file: str, branch: Branch, stack: Iterable[Frame]) -> Side | None:
    return next((side for frame in stack if frame.file == file and (side := branch.side(frame.line))), None)


def likeliest_first(each: Suspect) -> tuple[object, ...]:
    """Return a key that sorts `if`s and loops by how likely each is to be where the ranks took different paths."""
    # Of a rank that has finished, any early exit is between it and the others.
    is_placed = not each.branch.exit or each.separates(first=True) or all(call.stack for call, _ in each.sides)
    return (
        each.grade,
        each.is_overtaken,
        not each.is_open,
        _walks_data(each),
        each.trace.alike,
        not each.took_rare_path,
        each.took_rare_path and each.trace.times > 1,
        not each.separates(first=True),
        not each.is_between,
        _is_decided_further_in(each),
        not (each.is_between and each.bases == ["rank"] and is_placed),  # Others never came to a test inside it.
        not (each.is_local or each.branch.kind == "except"),
        not (each.is_between and each.is_shared),
        not each.feeds,
        _unlikelihood(each),
        not each.is_near,
        min((_distance(each, call.stack) for call in each.decided), default=(0, 0)),
        each.frame.key,
    )


def _is_decided_further_in(each: Suspect) -> bool:
    """Return whether a branch matters only by an early exit that a likelier branch inside it decides."""
    return each.only_exits and each.last_test is not None and _unlikelihood(each.last_test) <= _unlikelihood(each)


def _unlikelihood(each: Suspect) -> int:
    """Return 0 if what a branch tests must differ by rank, 1 if it may, and 2 if that is likely to be by design."""
    is_around_a_call = any(side in ("inside", "otherwise") for _, side in each.sides)
    if each.bases == ["rank"]:
        return 0 if is_around_a_call or each.is_between else 2
    return 0 if {"random", "clock"} & set(each.bases) else 1


def _distance(each: Suspect, stack: Stack) -> tuple[int, int]:
    frames = enumerate(users(stack))
    near = ((depth, abs(f.line - each.frame.line)) for depth, f in frames if side_of(each.frame.file, each.branch, [f]))
    return next(near, (len(stack), 0))
