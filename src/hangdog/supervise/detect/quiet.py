"""How long the job has been quiet, when that is worth a look, and when it is too long. It is handed the time."""

import statistics
from collections import deque

LEAST_STALL_S = 120.0
PAUSE_MULTIPLE = 3
FIRST_LOOK_S = 1.0
LONGEST_GAP_S = 10.0
LOOKING_SHARE = 1 / 20  # of a long pause, however slow one look is


class Quiet:
    """Tracks how long the job has gone without progress, its stall limit, and when to take the next snapshot.

    Progress is a step or a batch in a rank. A sign of life is weaker: it puts off a stall, but not a look. Work is
    weaker still. It puts off a stall, but the quiet goes on, since a collective's time-out does too.
    """

    def __init__(self, now: float, stall_after_s: float | None) -> None:
        self._stall_after_s = stall_after_s
        self._progress = self._life = self.last_work = now
        self._longest_pause = 0.0
        self.last_look = now  # when it began
        self._pauses: deque[float] = deque([0.0], maxlen=15)
        self._next_look = now + FIRST_LOOK_S

    def progressed(self, now: float) -> None:
        self._pauses.append(now - self._progress)
        self._progress = now
        self.lived(now)
        # A job with slow steps is not looked at during each of them.
        self._next_look = now + min(self.usual_pause_s, LONGEST_GAP_S)

    def lived(self, when: float) -> None:
        self._longest_pause = max(self._longest_pause, when - max(self._life, self.last_work))
        self._life = max(self._life, when)

    def excuse(self, now: float) -> None:
        """Restart the stall timer because the job was rightly idle, without counting that as a pause between steps."""
        self._progress = self._life = now
        self._next_look = now + FIRST_LOOK_S

    def looked(self, now: float, took_s: float) -> None:
        self.last_look = now - took_s
        gap = min(max(FIRST_LOOK_S, (now - self._progress) / 4), LONGEST_GAP_S)
        self._next_look = now + (max(gap, took_s / LOOKING_SHARE) if now - self._progress > 60 else gap)

    def look_is_due(self, now: float) -> bool:
        return now >= self._next_look

    def seconds(self, now: float) -> float:
        return now - self._life

    def since_progress(self, now: float) -> float:
        return now - self._progress

    @property
    def usual_pause_s(self) -> float:
        return max(FIRST_LOOK_S, 1.5 * statistics.median_low(self._pauses))  # the first is only start-up

    @property
    def limit_s(self) -> float:
        return self._stall_after_s or max(LEAST_STALL_S, PAUSE_MULTIPLE * self._longest_pause)
