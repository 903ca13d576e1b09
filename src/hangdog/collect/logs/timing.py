"""Works out how long a log shows no progress, and whether that is long for this job."""

from collections.abc import Iterable
from itertools import pairwise

from ...model.events import Cancelled
from .job import LoggedJob
from .stamps import Stamp

SHORTEST_STALL_S = 120
SHORTEST_SILENCE_S = 1800  # where no steps show the job's pace
PAUSE_FACTOR = 3


def quiet(job: LoggedJob) -> tuple[float | None, bool]:
    """Return the seconds since the log's last training step, or None, and whether that is long enough to be a stall."""
    timers = [seconds for seconds in job.waited_s.values() if seconds]
    stamps = list(job.step_stamps.values())
    spans = [min(later.since(own[-1]) for own in stamps) for later in job.later_stamps.values()] if stamps else []
    seconds = max([*timers, *(span for span in spans if span >= 0)], default=None)
    if seconds is None:
        return None, False
    return float(seconds), seconds >= max(SHORTEST_STALL_S, PAUSE_FACTOR * _longest_pause(stamps))


def add_silence(job: LoggedJob, cancelled: Cancelled) -> None:
    """Record in `cancelled` how long the job had printed nothing before it was cancelled, if time stamps show that."""
    lasts = [file.last_own for file in job.files if file.last_own]
    at = next((file.cancelled_at for file in job.files if file.cancelled_at), None)
    if not at or not lasts or not all(stamp for _, stamp in lasts):
        return
    seconds, quote = min(((at.since(stamp), quote) for quote, stamp in lasts if stamp), key=lambda pair: pair[0])
    if seconds >= 0:
        usual = max(SHORTEST_SILENCE_S, PAUSE_FACTOR * _longest_pause(file.own_stamps for file in job.files))
        cancelled.silent_s, cancelled.long_silent, cancelled.last_line = float(seconds), seconds >= usual, (quote,)


def _longest_pause(series: Iterable[list[Stamp]]) -> int:
    return max((after.since(before) for stamps in series for before, after in pairwise(stamps)), default=0)
