"""Decides whether another attempt is worth making, and how long to wait before it."""

from collections.abc import Callable

from ...cluster.messages import Failure
from ...model.report import Action, Report

FIRST_DELAY_S, LONGEST_DELAY_S = 0.5, 60.0
LONG_ATTEMPT_S = 600  # an attempt that lasted this long starts the back-off afresh


class Restarts:
    """Counts a job's restarts, and stops restarting when they are used up or the same failure repeats."""

    def __init__(self, most: int, asked_to_stop: Callable[[], object] = lambda: False) -> None:
        self.attempt = 0
        self.last: Failure | None = None
        self._most = most
        self._asked_to_stop = asked_to_stop
        self._quick_failures = 0

    def plan(self, report: Report, saved: bool) -> Action:
        """Return the decision to restart or give up. `saved` means that this attempt wrote a state or a checkpoint."""
        if self._asked_to_stop():
            return Action("restart", False, "the job has been asked to stop")
        last, self.last = self.last, _failure(report)
        (where, step), gained = self.last, saved and bool(report.step)
        if where and last and last[0] == where and (step == last[1] or (step < last[1] and not gained)):
            text = "not restarting: the same cause at the same line twice, at no later step, is a bug"
            return Action("give-up", True, text)
        if self.attempt >= self._most:
            return Action("give-up", True, f"not restarting: all {self._most} restarts are used up")
        if gained:  # The job gets further each time, so a longer wait would only waste time.
            self._quick_failures = 0
        return Action("restart", True, f"starting the job again ({self.attempt + 1} of {self._most})")

    def next_delay(self, ran_s: float) -> float:
        """Count a restart, and return the seconds to wait before it, which grow while runs (`ran_s`) are short."""
        self.attempt += 1
        self._quick_failures = 1 if ran_s > LONG_ATTEMPT_S else self._quick_failures + 1
        return float(min(FIRST_DELAY_S * 1.5 ** min(self._quick_failures - 1, 20), LONGEST_DELAY_S))


def _failure(report: Report) -> Failure:
    """Return ("cause file:line", step) for a report, to spot a repeated failure. The text is empty without a line."""
    lines = (f"{first.cause} {at.file}:{at.line}" for first in report.findings[:1] for at in first.locations)
    return next(lines, ""), report.step or 0
