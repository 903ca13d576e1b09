"""Reads what a rank has noted of its training, and asks rank 0 now and then which of the job's lines have run."""

import msgspec

from ...model.training import Runs, Training, TrainingCode
from ...probe import wire
from .notes import departed_process
from .probes import Page, Probes

FIRST_ASKED_AT, ASKED_AGAIN_AT_TIMES = 16, 16  # steps
ANSWER_S = 2.0


class TrainingReader:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._runs: Runs = ()
        self._due = FIRST_ASKED_AT

    def read(self, page: Page) -> Training:
        training = msgspec.convert(page.notes.get("trained", {}), Training)
        training.joins = "join" in page.notes
        if page.gone_at and (ending := departed_process(page, "").exit):
            training.has_exited, training.has_finished = True, ending.code == 0
        if page.notes.get("rank") == 0 and training.code != TrainingCode():
            training.code = msgspec.structs.replace(training.code, runs=self._lines_run(page))
        return training

    def _lines_run(self, page: Page) -> Runs:
        # New counts mean a new analysis, which should not hold up the job's exit.
        runs = None if self._runs else page.notes.get("runs")
        if not page.gone_at and page.counters[wire.STEPS] >= self._due:
            self._due = page.counters[wire.STEPS] * ASKED_AGAIN_AT_TIMES
            runs = (self._probes.ask({page.pid: {"ask": "runs"}}, ANSWER_S).get(page.pid) or {}).get("runs")
        if runs:
            self._runs = tuple((file, tuple(lines.items())) for file, lines in runs.items())
        return self._runs
