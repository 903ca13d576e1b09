"""Looks at a job that is quiet, has crashed or is about to be stopped, and hands any news to the responder."""

import contextlib
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ..diagnose import diagnose
from ..model.evidence import FORMAT, Evidence, joined
from ..model.grades import Grade, grade_of
from ..model.report import SCHEMA, Action, Report
from .crew import Abandoned, Crew, Ending
from .lookout import living
from .responder import Responder
from .suspension import awake_time

BETWEEN_LOOKS_S = 0.3
QUIET_AT_STOP_S = 10.0  # a job that is stopped after this much quiet gets a last look


class Examiner:
    def __init__(self, crew: Crew, responder: Responder, on_verdict: Callable[[], None] = lambda: None) -> None:
        self._crew = crew
        self._lookout = crew.lookout
        self._responder = responder
        self._on_verdict = on_verdict
        self._ending: Ending | None = None
        self._headline = ""
        self._looking_s = 0.0

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._ending, self._headline, self._looking_s = None, "", 0.0
        try:
            with contextlib.suppress(Abandoned):
                yield
        finally:
            self._lookout.quiet.looked(awake_time(), self._looking_s)
            self._crew.adjourn(self._ending, self._headline, self._looking_s)

    def _look(self, first: Evidence | None = None, stalled: bool = False) -> Evidence:
        """A second look is thorough, and comes joined to the first."""
        began = awake_time()
        try:
            if first is None:
                return self._crew.look()
            time.sleep(BETWEEN_LOOKS_S)
            return joined(first, self._crew.look(thorough=True, stalled=stalled))
        finally:
            self._looking_s += awake_time() - began

    def examine(self, insist: bool) -> None:
        """`insist`: the quiet has lasted so long that it is to be reported, proof or not."""
        if not self._crew.take_turn(urgent=insist):
            return
        with self._turn():
            glance = self._look()
            if not self._is_worth_a_second_look(glance) and not (insist and glance.overdue):
                return
            evidence = self._look(glance, stalled=insist)
            if self._lookout.poll() or self._crew.interrupted():
                return
            report = diagnose(evidence)
            given_up = evidence.overdue and self._lookout.options.gives_up(evidence.quiet_s or 0.0)
            grade = self._grade(report, evidence)
            if grade and (given_up or self._is_new(report, grade)):
                self._tell(report, grade)
                self._ending = self._responder.respond(report, evidence, self._crew, given_up)
                if any(action.kind == "heal" and action.done for action in report.actions):
                    self._lookout.start_afresh()

    def _grade(self, report: Report, evidence: Evidence) -> Grade:
        return grade_of(report, evidence.overdue and self._lookout.options.acts)

    def _tell(self, report: Report, grade: Grade) -> None:
        self._crew.confirm_turn()
        self._lookout.tell([*self._lookout.told, (grade, report.findings[0].cause)], report)
        self._headline = self._lookout.messenger.note_headline(report)
        self._on_verdict()

    def _is_worth_a_second_look(self, glance: Evidence) -> bool:
        report, told = diagnose(glance, two_looks=False), self._lookout.told
        self._lookout.note_waits(report)
        grade = self._grade(report, glance)
        if grade > Grade.STALLED:
            return grade > self._lookout.grade
        return bool(told and grade) and report.findings[0].cause != "unknown" and self._is_new(report, grade)

    def _is_new(self, report: Report, grade: Grade) -> bool:
        """A stall after a proof is only a look that failed, so a verdict never goes back."""
        return grade >= self._lookout.grade and (grade, report.findings[0].cause) not in self._lookout.told

    def look_before_the_end(self) -> None:
        lookout = self._lookout
        lookout.poll()
        lookout.stopping = True
        if lookout.told or lookout.quiet_s < min(QUIET_AT_STOP_S, lookout.limit_s):
            return
        if not self._crew.wait_for_turn(crashed=False):
            return
        with self._turn():
            first = self._look()
            both = self._look(first)
            evidence = replace(first if living(both) < living(first) else both, overdue=True)
            report = diagnose(evidence)
            if report.findings:
                self._tell(report, grade_of(report))
                report.actions.append(Action("kill", True, "the job was asked to end while it was quiet"))
                self._responder.record(report, evidence)

    def look_into_crash(self, status: int, may_look: bool) -> None:
        if not self._crew.wait_for_turn(crashed=True):
            return
        with self._turn():
            evidence, report = Evidence(FORMAT, "run", exit_status=status), Report(SCHEMA, "crashed")
            try:
                if may_look:
                    evidence = replace(self._crew.look(crashed=True), quiet_s=None, overdue=False, exit_status=status)
                    report = replace(diagnose(evidence), verdict="crashed")
            except Abandoned:
                raise
            except Exception as error:  # the job's status must still get through
                self._lookout.messenger.say(f"could not tell why the job failed: {type(error).__name__}")
            self._crew.confirm_turn()
            if report.findings:
                self._headline = self._lookout.messenger.note_headline(report)
                self._ending = self._responder.respond(report, evidence, self._crew, given_up=False)
            else:
                self._ending = self._responder.respond_to_status(status, report, self._crew)
