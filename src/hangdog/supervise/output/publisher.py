"""Writes this supervisor's status file and its metrics, from a thread of its own: the file system may be what hangs."""

import contextlib
import os
import threading
import time
from pathlib import Path

import msgspec

from ...cluster.identity import NodeIdentity
from ...cluster.statuses import status_file, this_machine
from ...fs import write_atomically
from ...model.base import UsageError
from ...model.grades import Grade
from ...model.notices import Notice
from ...model.pace import thin
from ...model.report import SCHEMA
from ...model.status import RankStatus, Resume, State, Status, merge_resumes
from ...runfolder.folder import RunFolder
from ...runfolder.runs import load
from ..detect.tracker import StallTracker
from .time_ledger import TimeLedger

INTERVAL_S = 30.0
LAST_WRITE_S = 2.0
MOST_NOTICES = 20
MOST_OUTAGES = MOST_RESUMES = MOST_RESTARTS = 100


class Publisher:
    """Keeps this supervisor's status file and metrics file up to date."""

    def __init__(self, folder: RunFolder, identity: NodeIdentity, metrics: Path | None) -> None:
        self.status = Status(SCHEMA, identity.node, os.getpid(), time.time(), INTERVAL_S, "starting")
        self.status.launch, self.status.nodes, self.status.machine = identity.launch, identity.size, this_machine()
        self.status.least_nodes = identity.least
        self.ranks: list[RankStatus] = []  # as the last tick found them
        self._file = status_file(folder.path, identity)
        self._job_name = folder.path.resolve().name
        self._metrics = metrics
        self._resumes: list[Resume] = []
        self._ledger, self._ledger_lock = TimeLedger(time.time()), threading.Lock()
        self._restarts: list[float] = []
        self._changed = threading.Event()
        self._closing = False
        self._progressed = time.time()
        self._grade = Grade.NONE
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def follow(self, tracker: StallTracker) -> None:
        """Update the job's published status: running or stalled, for how long, and where each rank waits."""
        ranks = [msgspec.structs.replace(rank, waiting=tracker.waiting.get(rank.rank)) for rank in self.ranks]
        self.update("running" if tracker.pulse.life else "starting", tracker.quiet_s, ranks, tracker.told.grade)

    def update(
        self, state: State, quiet_s: float = 0.0, ranks: list[RankStatus] | None = None, grade: Grade = Grade.NONE
    ) -> None:
        """Set the job's status. A new state is written at once, and the rest with the next regular write."""
        state = "hung" if grade is Grade.HUNG else "stalled" if grade else state
        before, self._grade = (self.status.state, self._grade), grade
        self.status.likely_hung = grade in (Grade.LIKELY, Grade.LIKELY_OVERDUE)
        self.status.has_way_out = grade is Grade.WAY_OUT
        self._note_outage(state, quiet_s)
        self.status.state, self.status.quiet_s = state, quiet_s
        self.note_ranks(ranks or [])
        if state == "restarting":
            self._restarts = [*self._restarts, round(time.time(), 1)][-MOST_RESTARTS:]
            self._end_attempt()
        if (state, grade) != before:
            self._changed.set()

    def note_ranks(self, ranks: list[RankStatus]) -> None:
        with self._ledger_lock:
            self._ledger.add(ranks, time.time())
            self.status.ranks = ranks or self.status.ranks

    def _end_attempt(self) -> None:
        with self._ledger_lock:
            self._ledger.end_attempt(time.time())

    def _note_outage(self, state: State, quiet_s: float) -> None:
        """Add to the status's list of downtimes when the job stalls or restarts, and close the entry when it runs."""
        outages, now = self.status.outages, time.time()
        is_open = bool(outages) and outages[-1][1] is None
        if state in ("stalled", "hung", "restarting") and not is_open:
            began = self._progressed if state == "restarting" else now - quiet_s
            self.status.outages = [*outages, (began, None)][-MOST_OUTAGES:]
        elif state == "running":
            self._progressed = now - quiet_s
            if is_open:
                self.status.outages = [*outages[:-1], (outages[-1][0], self._progressed)]

    def note_resumes(self, reported: list[Resume]) -> list[tuple[Resume, str]]:
        """Add what the job has reported of its resumes to the status, and return each difference that is new."""
        known = {(each.id, text) for each in self._resumes for text in each.differences}
        if (resumes := merge_resumes([*self._resumes, *reported])) != self._resumes:
            self._resumes = resumes
            self._changed.set()
        return [(each, text) for each in resumes for text in each.differences if (each.id, text) not in known]

    def stand_by(self, is_spare: bool) -> None:
        self.status.is_spare, self.status.ranks, self.ranks = is_spare, [], []
        self._changed.set()

    def note_drill(self, outcome: str) -> None:
        self.status.drill = outcome
        self._changed.set()

    def note(self, notice: Notice) -> None:
        self.status.notices = [*self.status.notices, notice][-MOST_NOTICES:]
        self.status.warnings = [each.paragraph for each in self.status.notices]
        self._changed.set()

    def close(self, state: State, exit_status: int | None) -> None:
        self._end_attempt()
        self.status.state, self.status.exit_status, self._closing = state, exit_status, True
        self.status.likely_hung = self.status.has_way_out = False
        self._changed.set()
        self._thread.join(LAST_WRITE_S)

    def _keep_writing(self) -> None:
        earlier = msgspec.structs.replace(self.status)
        with contextlib.suppress(OSError, UsageError):
            earlier = load(str(self._file), Status)[1]
        while True:
            self._changed.clear()
            last, self.status.time = self._closing, time.time()
            self.status.resumes = [*earlier.resumes, *self._resumes][-MOST_RESUMES:]
            with self._ledger_lock:
                status = self._ledger.added_to(self.status, time.time())
            if min((each.rank for each in status.ranks if each.rank is not None), default=0) == 0:
                status.history = thin([*earlier.history, *self._ledger.history])
                status.restarts = [*earlier.restarts, *self._restarts][-MOST_RESTARTS:]
            with contextlib.suppress(OSError):
                write_atomically(self._file, msgspec.json.encode(status))
            if self._metrics:
                from ...report import metrics

                with contextlib.suppress(OSError):  # readable by the exporter, which is another user
                    write_atomically(self._metrics, metrics.render(status, self._job_name).encode(), 0o644)
            if last:
                return
            self._changed.wait(INTERVAL_S)
