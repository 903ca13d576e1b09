"""Works out which way a process went at a branch, and how often, from the counts of the lines around it."""

from collections.abc import Callable, Mapping

from ...model.branches import SOME, Ways
from ...probe import wire
from .outline import BranchNode

_Pending = Callable[[int], int]


def ways_at(point: BranchNode, runs: Mapping[int, int], at: int = 0) -> Ways | None:
    """Return how often a process entered and skipped an `if`, loop or `except`, or None if it never reached it.

    `runs` has its execution counts by line number, and `at` is the line where it now stands.
    """
    counted, branch = point.counted, point.branch

    def in_arm(start: int) -> _Pending:
        return lambda line: 1 if start <= at < line else 0

    reached = _count(counted.before, runs, lambda line: -1 if line <= at <= point.line else 0)
    reached = _best(reached, _count(counted.after, runs, in_arm(point.line + 1)))
    entered = _count(counted.entered, runs, in_arm(branch.inside[0]))
    passed = _count(counted.passed, runs, in_arm(branch.otherwise[0] if branch.otherwise else branch.inside[1] + 1))
    tested = _count(counted.tested, runs, lambda _: 0)
    if not (reached or entered or passed or tested):
        return None
    ways = _best(entered, _rest(reached, passed)), _best(passed, _rest(reached, entered))
    if branch.kind == "except":
        ways = tested if entered is None else entered, reached or SOME
    return Ways(point.line, *(times and max(times, SOME) for times in ways))


def _count(lines: list[int], runs: Mapping[int, int], pending: _Pending) -> int | None:
    """Return the execution count shared by `lines`, from `runs` by line. `pending` corrects for an unfinished pass."""
    known = [line for line in lines if line in runs]
    if counted := next((line for line in known if runs[line] > 0), None):
        return runs[counted] + pending(counted)
    if cyclic := next((line for line in known if runs[line] < wire.UNCOUNTED), None):
        return runs[cyclic] - pending(cyclic)
    if any(runs[line] == wire.UNCOUNTED or pending(line) > 0 for line in known):
        return SOME
    return 0 if known else None


def _rest(whole: int | None, part: int | None) -> int | None:
    if not whole or part is None or part == SOME:
        return None
    if whole == SOME or not part:
        return None if part else whole
    if whole < SOME or part < SOME:
        is_comparable = max(whole, part) < wire.COUNTS_WRAP_FROM
        rest = (abs(whole) - abs(part)) % wire.SHORT_PERIOD
        return (rest if rest <= 1 else SOME) if is_comparable else None  # More may as well be a period more.
    if whole >= wire.COUNTS_WRAP_FROM:
        return (whole - part) % wire.COUNT_PERIOD or (None if part < wire.COUNTS_WRAP_FROM else 0)
    return whole - part if whole >= part else None


def _best(seen: int | None, derived: int | None) -> int | None:
    """Return a line's measured execution count `seen`, or the count `derived` by subtraction if that says more."""
    return derived if seen is None or (seen == SOME and derived) else seen
