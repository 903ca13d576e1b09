"""Decides whether another attempt is worth making, and how long to wait before it."""

from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from ...cluster.messages import End, Failure
from ...model.nodes import host_of
from ...model.report import Action, Report

FIRST_DELAY_S, LONGEST_DELAY_S = 0.5, 60.0
LONG_ATTEMPT_S = 600  # after an attempt that lasted this long, a wait would only waste time


class Restarts:
    """Counts a job's restarts, and stops restarting when they get it no further or the same failure repeats."""

    def __init__(self, most: int, asked_to_stop: Callable[[], object] = lambda: False) -> None:
        self.attempt = 0
        self._most, self._asked_to_stop = most, asked_to_stop
        self._last: Failure | None = None
        self._in_a_row = 0  # restarts since an attempt last got further
        self._furthest = 0  # of the steps at which attempts have failed
        self._faults: dict[str, int] = {}  # by host
        self._last_faulty: list[str] = []

    def plan(self, report: Report, *, saved: bool, is_kept: bool = False) -> Action:
        """Return the decision to restart or give up.

        `saved` means that this attempt wrote a state or a checkpoint, and `is_kept` that the next goes on from it.
        """
        if self._asked_to_stop():
            return Action("restart", False, "the job has been asked to stop")
        last, self._last = self._last, _failure(report)
        (where, step), gained = self._last, saved and bool(report.step)
        # In a sweep the steps begin at 0 again, so a new state shows progress at any step.
        if step > self._furthest or is_kept:
            self._in_a_row, self._furthest = 0, max(step, self._furthest)
        if where and last and last[0] == where and (step == last[1] or (step < last[1] and not gained)):
            text = "not restarting: the same cause at the same line twice, at no later step, is a bug"
            return Action("give-up", True, text)
        if self._in_a_row >= self._most:
            return Action("give-up", True, f"not restarting: all {self._most} restarts are used up, with no progress")
        self._in_a_row += 1
        return Action("restart", True, f"starting the job again ({self._in_a_row} of {self._most})")

    def faulty_of(self, report: Report, nodes: Collection[str]) -> list[str]:
        """Return the hosts to leave out. If these nodes cannot meet, the wrong end of a dead link was replaced."""
        cannot_meet = any(first.cause == "rendezvous-incomplete" for first in report.findings[:1])
        still_here = set(map(host_of, nodes)).intersection(self._last_faulty if cannot_meet else ())
        return report.faulty_nodes or sorted(still_here)

    def with_counts(self, end: End) -> End:
        """Return the decision to end an attempt with our counts in it, since any node may take the next one."""
        self._faults = dict(Counter(self._faults) + Counter({*end.faulty, *map(host_of, end.lost)}))
        self._last_faulty = end.faulty
        counts = {"in_a_row": self._in_a_row, "furthest": self._furthest, "faults": self._faults}
        return replace(end, attempt=self.attempt, failure=self._last, **counts)

    def adopt_counts(self, end: End) -> None:
        self.attempt, self._last, self._in_a_row, self._furthest = end.attempt, end.failure, end.in_a_row, end.furthest
        self._faults, self._last_faulty = end.faults, end.faulty

    def next_delay(self, ran_s: float) -> float:
        """Count a restart, and return the seconds to wait before it, which grow while short runs get no further."""
        self.attempt += 1
        if ran_s > LONG_ATTEMPT_S or self._in_a_row <= 1:
            return 0.0
        return float(min(FIRST_DELAY_S * 1.5 ** min(self._in_a_row - 2, 20), LONGEST_DELAY_S))


def _failure(report: Report) -> Failure:
    """Return ("cause file:line", step) for a report, to spot a repeated failure. The text is empty without a line.

    A node's fault is no bug of the job's, wherever that was waiting.
    """
    lines = (f"{first.cause} {at.file}:{at.line}" for first in report.findings[:1] for at in first.locations)
    return "" if report.faulty_nodes else next(lines, ""), report.step or 0
