"""What one supervisor knows of the present stretch of quiet: how long it is, what was seen and what has been told."""

from msgspec.structs import replace

from ..cluster.messages import Told
from ..model.evidence import Evidence
from ..model.grades import Grade
from ..model.report import Report
from ..model.units import duration
from .messenger import Messenger
from .node import Node
from .options import Options
from .quiet import Quiet
from .suspension import awake_time

TICK_S = 0.5


def living(evidence: Evidence) -> int:
    return sum(not process.exit for process in evidence.snapshots[-1].processes)


class Lookout:
    def __init__(self, node: Node, options: Options, messenger: Messenger) -> None:
        self.node = node
        self.options = options
        self.messenger = messenger
        self.quiet = Quiet(awake_time(), options.stall_after_s)
        self.progress = 0  # polls that found some
        self.told: Told = []
        self.waiting: dict[int | None, str] = {}  # by rank
        self.stopping = False  # the scheduler may be signalling the job's processes itself
        self._last_seen: Evidence | None = None  # in this stretch of quiet
        self._told_at = self._quiet_since = 0.0
        self._written: Report | None = None  # the last of those told, if this node wrote it
        self._others_lived, self._others_limit_s = float("-inf"), 0.0

    @property
    def own_quiet_s(self) -> float:
        return self.quiet.seconds(awake_time())

    @property
    def own_limit_s(self) -> float:
        limit_s = min(self.quiet.limit_s, self.options.give_up_after_s or float("inf"))
        return max(limit_s, self.node.activity.patience_s())

    @property
    def quiet_s(self) -> float:
        """Of the whole job, as far as this node has heard."""
        return min(self.own_quiet_s, awake_time() - self._others_lived)

    @property
    def limit_s(self) -> float:
        return max(self.own_limit_s, self._others_limit_s)

    @property
    def grade(self) -> Grade:
        return max((grade for grade, _ in self.told), default=Grade.NONE)

    def must_insist(self) -> bool:
        overdue_s = self.quiet_s - self.limit_s
        unconfirmed = self.grade is Grade.LIKELY and awake_time() - self.quiet.last_look > overdue_s
        return overdue_s > 0 and (
            not self.told or self.options.gives_up(self.quiet_s) or (unconfirmed and self.options.acts)
        )

    def poll(self) -> bool:
        now = awake_time()
        progressed, lived = self.node.activity.poll()
        if lived:
            self.moved(now)
        if progressed:
            self.quiet.progressed(now)
            self.progress += 1
        return progressed

    def moved(self, when: float) -> None:
        self._recovered(when)
        self.waiting, self._others_limit_s, self._last_seen = {}, 0.0, None
        self.quiet.lived(when)

    def heard(self, quiet_s: float, limit_s: float) -> None:
        """The figures of the whole job."""
        self._others_lived, self._others_limit_s = awake_time() - quiet_s, limit_s
        if self._others_lived > self._told_at:
            self._recovered(self._others_lived)

    def start_afresh(self) -> None:
        """A remedy is under way, and gets as long as any pause would."""
        self.told, self._written = [], None
        self.quiet.lived(awake_time())

    def tell(self, told: Told, written: Report | None = None) -> None:
        now = awake_time()
        if not told:
            self._recovered(now)
        elif told != self.told:
            self.told, self._written, self._told_at, self._quiet_since = told, written, now, now - self.quiet_s

    def _recovered(self, when: float) -> None:
        if self._written:
            self.messenger.say(f"the job is moving again, after {duration(when - self._quiet_since)}")
            self.messenger.notify("recovered", self._written)
        self.told, self._written = [], None

    def look(self, thorough: bool = False, stalled: bool = False) -> Evidence:
        snapshot = self.node.look(thorough, stalled)
        age_s = self.node.activity.last_collective_s(snapshot)
        if age_s is not None and age_s < self.own_quiet_s - TICK_S:
            self.moved(awake_time() - age_s)
        quiet_s, last = self.own_quiet_s, self._last_seen
        evidence = self.node.evidence([snapshot], quiet_s, overdue=quiet_s > self.own_limit_s)
        if not self.stopping:
            self._last_seen = evidence
        elif last and not thorough and living(evidence) < living(last):
            return replace(last, quiet_s=quiet_s)  # it is too late to look, so the look before has to do
        return evidence

    def note_waits(self, report: Report) -> None:
        self.waiting = {rank: each.doing for each in report.positions for rank in each.ranks}
        if report.positions:
            self.waiting[None] = report.positions[-1].doing  # of a job without ranks
