"""The present stretch of quiet: how long it is, what has been seen and told in it, and what is due. It does no I/O.

torch aborts a job whose collective outlasts its group's time-out, so a stall is reported, and the remedies are tried,
some way before that. Ending the job is another matter: it may yet go on, or catch the error. That is brought forward
only for a long time-out, and only to the last moment.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from ...cluster.messages import Told
from ...model.evidence import Evidence
from ...model.grades import Grade
from ...model.report import Report
from ..node import Pulse
from ..options import Options
from .quiet import Quiet

TICK_S = 0.5
SHORTEST_TIMEOUT_S = 15.0  # any less leaves no time for two looks, and is meant to fire
LONG_TIMEOUT_S = 300.0  # torch's defaults are longer, and those that jobs catch are shorter
REPORT_SHARE, LEAST_REPORT_S = 1 / 5, 6.0  # of the time-out, left for the report and the rescue
LAST_CALL_S = 20.0
ABORT_S = 180.0  # NCCL's watchdog dumps its state before it aborts
FREED_S = 10.0  # Its abort frees the stream, so Python may run on for a moment before the process ends.


class Due(NamedTuple):
    """Which time limits a stall has reached: the stall limit, a collective's near time-out, `--give-up-after`."""

    overdue: bool = False  # the quiet has outlasted the stall limit
    near_abort: bool = False
    given_up: bool = False  # --on-hang applies even to a stall


class Recovery(NamedTuple):
    """A record that the job has made progress again after this node reported it as stalled or hung."""

    report: Report  # the last one
    quiet_s: float
    what_moved: str
    after_timeout: bool  # a collective's time-out has passed, which even a hung job may survive


class StallTracker:
    """Tracks how long the job has made no progress, what has been reported of that, and which limits have passed."""

    def __init__(self, options: Options, now: Callable[[], float], on_recovery: Callable[[Recovery], None]) -> None:
        self._options, self._now, self._on_recovery = options, now, on_recovery
        self.quiet = Quiet(now(), options.stall_after_s)
        self.pulse = Pulse()
        self.told = Told()
        self.waiting: dict[int | None, str] = {}  # by rank
        self.last_seen: Evidence | None = None
        self._written: Report | None = None
        self._told_at = self._quiet_since = 0.0
        self._others_lived, self._others_limit_s = -inf, 0.0
        self._abort_at, self._timeout_s = inf, 0.0
        self._is_on_gpu, self._freed_at = False, inf
        self._spared_until = -inf
        self._survived_s = 0.0  # the longest time-out that this job has outlived

    @property
    def own_quiet_s(self) -> float:
        return self.quiet.seconds(self._now())

    @property
    def own_limit_s(self) -> float:
        return max(min(self.quiet.limit_s, self._options.give_up_after_s or inf), self.pulse.patience_s)

    @property
    def quiet_s(self) -> float:
        """The seconds since any process of the job, on any node that has been heard from, last made progress."""
        return min(self.own_quiet_s, self._now() - self._others_lived)

    @property
    def idle_s(self) -> float:
        """The seconds since the job last made progress or showed other activity, such as new output or file writes."""
        return min(self.quiet_s, self._now() - self.quiet.last_work)

    @property
    def limit_s(self) -> float:
        return max(self.own_limit_s, self._others_limit_s)

    @property
    def is_moving(self) -> bool:
        return self.quiet.since_progress(self._now()) < min(self.quiet.usual_pause_s, self.own_limit_s)

    @property
    def has_timed_out(self) -> bool:
        return -2 * TICK_S < self._now() - self._abort_at < ABORT_S

    def due(self) -> Due:
        options, quiet_s, left_s = self._options, self.quiet_s, self._abort_at - self._now()
        # An operation that was pending long before the quiet, such as a standing receive, is not what holds the job.
        threatens = left_s > 0 and self._timeout_s > self._survived_s and quiet_s > self._timeout_s / 2
        near = threatens and left_s < max(self._timeout_s * REPORT_SHARE, LEAST_REPORT_S)
        idle_s = self.idle_s
        at_work = idle_s < quiet_s and idle_s <= self.limit_s
        last_call = threatens and left_s < LAST_CALL_S and self._timeout_s >= LONG_TIMEOUT_S and not at_work
        overdue = idle_s > self.limit_s or last_call
        gives_up = options.on_hang != "report" and options.give_up_after_s is not None
        gives_up &= self._now() >= self._spared_until
        given_up = gives_up and overdue and (last_call or idle_s > (options.give_up_after_s or 0))
        return Due(overdue=overdue, near_abort=near, given_up=given_up)

    def must_insist(self) -> bool:
        """Return whether a time limit calls for a full diagnosis now, even if the first snapshot suggests no hang."""
        due, told = self.due(), self.told
        if due.given_up or self.owes_remedies(due) or ((due.overdue or due.near_abort) and not told.reports):
            return True
        looked_since = self._now() - self.quiet.last_look <= self.idle_s - self.limit_s
        return told.grade is Grade.LIKELY and self._options.acts and self.idle_s > self.limit_s and not looked_since

    def owes_remedies(self, due: Due) -> bool:
        return due.near_abort and (self._options.heal or self._options.rescue) and not self.told.remedied

    def note(self, pulse: Pulse) -> None:
        before, self.pulse = self.pulse, pulse
        if pulse.life != before.life:
            where = f"pids {pulse.moved}" if pulse.moved else "a process that has ended, or a Ray worker"
            self.moved(self._now(), f"a step, batch or mark was counted in {where}")
        if pulse.progress != before.progress:
            self.quiet.progressed(self._now())

    def moved(self, when: float, what: str) -> None:
        """Record that the job made progress at the time `when`, which ends any stall. `what` is for the log."""
        self.quiet.lived(when)
        if self._may_be_aborting(when):
            return
        self._recovered(when, what)
        if self._abort_at < when:
            self._survived_s = max(self._survived_s, self._timeout_s)
        self.waiting, self._others_limit_s, self.last_seen, self._abort_at = {}, 0.0, None, inf

    def _may_be_aborting(self, when: float) -> bool:
        """Return whether progress at the time `when` may only be what a time-out on a GPU has let through."""
        self._freed_at = min(self._freed_at, when) if self._is_on_gpu and self.has_timed_out else inf
        return 0 <= when - self._freed_at < FREED_S

    def note_work(self, age_s: float | None) -> None:
        """Record activity such as output `age_s` seconds ago. It ends a stall unless a collective is near time-out."""
        if age_s is not None:
            self.quiet.last_work = max(self.quiet.last_work, self._now() - age_s)
            if self.quiet.last_work > self._told_at and not (self.due().near_abort or self.has_timed_out):
                self._recovered(self.quiet.last_work, "output, a file or a progress bar showed new work")

    def spare(self) -> None:
        """Put off giving up on the job by another `--give-up-after`."""
        self._spared_until = self._now() + (self._options.give_up_after_s or 0)

    def heard(self, quiet_s: float, limit_s: float) -> None:
        """Record from the other nodes how long the whole job has made no progress, and their longest stall limit."""
        self._others_lived, self._others_limit_s = self._now() - quiet_s, limit_s
        if self._others_lived > self._told_at and not self._may_be_aborting(self._others_lived):
            self._recovered(self._others_lived, "another node saw progress")

    def saw(self, own: Evidence, began: float) -> None:
        """Keep this node's latest snapshot, taken at `began`, unless a collective's time-out is ending the job."""
        if not self.has_timed_out:
            self.last_seen = own
            self.note_deadline(own, began)

    def note_deadline(self, evidence: Evidence, began: float) -> None:
        if not self.has_timed_out:
            deadlines = _deadlines(evidence, self.quiet_s)
            left_s, self._timeout_s, self._is_on_gpu = min(deadlines, default=(inf, 0.0, False))
            self._abort_at = began + left_s

    def note_waits(self, report: Report) -> None:
        self.waiting = {rank: each.doing for each in report.positions for rank in each.ranks}
        if report.positions:
            self.waiting[None] = report.positions[-1].doing  # of a job without ranks

    def start_afresh(self) -> None:
        """Restart the stall timer and forget earlier reports, so that a remedy under way has time to take effect."""
        self.told, self._written = Told(), None
        self.quiet.lived(self._now())

    def tell(self, told: Told, written: Report | None = None) -> None:
        now = self._now()
        if not told.reports:
            self._recovered(now, "another node saw the quiet end")
        elif told.reports != self.told.reports:
            self._written, self._told_at, self._quiet_since = written, now, now - self.quiet_s
        self.told = told

    def _recovered(self, when: float, what: str) -> None:
        if self._written:
            self._on_recovery(Recovery(self._written, when - self._quiet_since, what, self._abort_at < when))
        self.told, self._written = Told(), None


def _deadlines(evidence: Evidence, quiet_s: float) -> Iterator[tuple[float, float, bool]]:
    """Yield (seconds left, time-out, is on a GPU) for each pending collective, whose age defaults to `quiet_s`."""
    snapshot = evidence.snapshots[-1]
    for membership in (each for process in snapshot.processes if not process.exit for each in process.memberships):
        group = snapshot.groups.get(membership.group)
        pending = [(each.timeout_s, each.age_s) for each in membership.pending if not each.timed_out]
        for own_s, age_s in pending if membership.recorded else [(None, None)]:
            timeout_s = own_s or (group and group.timeout_s) or 0.0
            left_s = timeout_s - (quiet_s if age_s is None else age_s)
            if timeout_s >= SHORTEST_TIMEOUT_S and left_s > 0 and left_s + quiet_s > timeout_s / 2:
                yield left_s, timeout_s, any(each.on_gpu for each in membership.pending)
