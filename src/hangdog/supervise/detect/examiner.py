"""Examines a job that is quiet, has crashed or is about to be stopped, and hands any news to the responder."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ...cluster.coordinator import CROWDED, WAIT_S, Abandoned, Coordinator, Moving
from ...cluster.messages import End, KeepLead, Look, Rest
from ...diagnose import diagnose
from ...model.evidence import FORMAT, Evidence, joined
from ...model.grades import Grade, grade_of
from ...model.report import SCHEMA, Action, Report
from ...report import words
from ..lifecycle import Lifecycle, Phase
from ..options import Options
from ..output.messenger import Messenger
from ..output.publisher import Publisher
from ..recover.responder import Responder
from .member import Member, living
from .tracker import Due, StallTracker

BETWEEN_LOOKS_S = 0.3
QUIET_AT_STOP_S = 10.0  # a job that is stopped after this much quiet gets a last look
HURRIED_ANSWER_S = 3.0  # once the scheduler's grace period is running

log = logging.getLogger(__name__)


class Examiner:
    """Takes snapshots of a stalled or crashed job's threads, diagnoses them, and passes on any new finding."""

    def __init__(
        self,
        options: Options,
        member: Member,
        responder: Responder,
        life: Lifecycle,
        tracker: StallTracker,
        cluster: Coordinator,
        messenger: Messenger,
        publisher: Publisher,
    ) -> None:
        self._options, self._member, self._responder, self._publisher = options, member, responder, publisher
        self._life, self._tracker, self._cluster, self._messenger = life, tracker, cluster, messenger
        self._rest = Rest()  # what the other nodes will hear of this turn, unless it ends the job
        self._end: End | None = None
        self._progress = 0  # when the turn began

    def examine(self, insist: bool) -> None:
        """Diagnose a job that makes no progress, and report a hang. With `insist`, report a stall without proof too."""
        tracker, quiet = self._tracker, self._tracker.quiet
        pause_s = float("inf") if insist else quiet.since_progress(self._life.now())
        if not (self._cluster.may_try(pause_s, quiet.usual_pause_s) and self._cluster.take_turn()):
            return
        self._life.enter(Phase.EXAMINING)
        with self._turn():
            glance = self._look(Look())
            forecast = self._life.compute(diagnose, glance, False)
            tracker.note_waits(forecast)
            if self._is_excused(forecast):
                return
            log.debug("quiet for %.1f s; one look suggests %s", tracker.quiet_s, words.title(forecast))
            if not (insist and glance.overdue) and not self._is_worth_a_second_look(forecast):
                return
            evidence = self._with_look_before_abort(self._look_again(glance, stalled=insist))
            report = self._life.compute(diagnose, evidence)
            self._check_still_quiet()
            if self._is_excused(report):
                return
            if report.blind and _computes(evidence) and tracker.due().given_up:
                self._spare()
            due = tracker.due()
            grade = self._grade(report, due)
            if grade and (due.given_up or tracker.owes_remedies(due) or self._is_new(report, grade)):
                self._life.enter(Phase.RESPONDING)
                self._tell(report, grade)
                self._end = self._responder.respond(report, evidence, due)
                self._rest.healing = any(action.kind == "heal" and action.done for action in report.actions)

    def _spare(self) -> None:
        self._tracker.spare()
        self._messenger.say_once("the job is not given up while it uses the CPU, as its progress is not seen")

    def _is_excused(self, report: Report) -> bool:
        """Return whether the report shows activity, such as output, and no collective time-out is near or past."""
        self._rest.worked_s = report.worked_s
        self._tracker.note_work(report.worked_s)
        return report.worked_s is not None and not (self._tracker.due().near_abort or self._tracker.has_timed_out)

    def _grade(self, report: Report, due: Due) -> Grade:
        return Grade.STALLED if self._shows_loss(report) else grade_of(report, due.overdue and self._options.acts)

    def _shows_loss(self, report: Report) -> bool:
        """Return whether the report says that a node has died, although the ranks on the others still wait."""
        return report.verdict == "crashed" and bool(self._cluster.silent)

    def _is_worth_a_second_look(self, forecast: Report) -> bool:
        grade, told = self._grade(forecast, self._tracker.due()), self._tracker.told
        if self._shows_loss(forecast):
            return self._is_new(forecast, grade)
        if grade > Grade.STALLED:
            return grade > told.grade
        return (
            bool(told.reports and grade) and forecast.findings[0].cause != "unknown" and self._is_new(forecast, grade)
        )

    def _is_new(self, report: Report, grade: Grade) -> bool:
        """Return whether the report has a new cause or is surer of a hang than earlier ones, and is never less sure."""
        told = self._tracker.told
        return grade >= told.grade and (grade, report.findings[0].cause) not in told.reports

    def take_last_look(self) -> None:
        """Diagnose and record a job that was making no progress when SIGTERM came, before it is passed on."""
        tracker, began = self._tracker, self._life.now()
        self._member.poll()
        self._cluster.answer_s = HURRIED_ANSWER_S
        if tracker.told.reports or tracker.quiet_s < min(QUIET_AT_STOP_S, tracker.limit_s):
            return
        if not self._wait_for_turn(lambda: self._cluster.rested_at > began):
            return
        with self._turn():
            first = self._look(Look())
            both = self._look_again(first)
            evidence = replace(first if living(both) < living(first) else both, overdue=True)
            report = self._life.compute(diagnose, evidence)
            if report.findings and (report.worked_s is None or report.worked_s > QUIET_AT_STOP_S):
                self._tell(report, grade_of(report))
                report.actions.append(Action("kill", True, "the job was asked to end while it was quiet"))
                self._responder.record(report, evidence)

    def look_into_crash(self, status: int) -> None:
        if not self._wait_for_turn(lambda: self._cluster.crash_told):
            return
        with self._turn():
            self._rest.crashed = True
            evidence, report = Evidence(FORMAT, "run", exit_status=status), Report(SCHEMA, "crashed")
            try:
                remains = replace(self._look(Look(crashed=True)), quiet_s=None, overdue=False, exit_status=status)
                evidence = self._with_look_before_abort(remains)
                report = replace(self._life.compute(diagnose, evidence), verdict="crashed")
            except Abandoned:
                raise
            except Exception as error:  # the job must still be restarted
                log.warning("the look into the crash failed", exc_info=True)
                self._messenger.say(f"could not tell why the job failed: {type(error).__name__}")
            self._cluster.post(KeepLead())
            if report.findings:
                self._rest.headline = self._messenger.note_headline(report)
                self._end = self._responder.respond(report, evidence, Due())
            else:
                self._end = self._responder.respond_to_status(status, report)

    def restart_for_drill(self) -> None:
        """Find out which nodes the job has, and have all of them start it again."""
        began = self._life.now()
        if self._wait_for_turn(lambda: self._cluster.rested_at > began):
            with self._turn():
                self._look(Look(crashed=True))
                self._end = self._responder.respond_to_drill()

    def _with_look_before_abort(self, evidence: Evidence) -> Evidence:
        """If ranks died of a collective's time-out, return the evidence with the snapshot before that prepended."""
        died = evidence.exit_status or any(p.exit and p.rank is not None for p in evidence.snapshots[-1].processes)
        if not (died and any(answer.timed_out for answer in self._cluster.answers.values())):
            return evidence
        return replace(joined(self._look(Look(crashed=True, recall=True)), evidence), timed_out=True)

    def _wait_for_turn(self, is_seen_to: Callable[[], bool]) -> bool:
        """Wait until this node may lead a diagnosis. Return False if the job is to end or `is_seen_to()` first."""
        self._cluster.listen(0)
        while True:
            self._member.follow()
            if self._cluster.end or is_seen_to():
                return False
            if self._cluster.take_turn():
                return True
            self._life.sleep(WAIT_S)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        tracker, rest = self._tracker, Rest()
        self._rest, self._end, self._progress = rest, None, tracker.pulse.progress
        try:
            yield
        except Abandoned:
            log.debug("the job has moved, or another node leads")
            if self._cluster.crowded:
                self._messenger.say_once(f"{CROWDED}: give each its own --dir")
        finally:
            if rest.healing:
                tracker.start_afresh()
            tracker.quiet.looked(self._life.now(), rest.took_s)
            rest.told, rest.quiet_s, rest.limit_s = tracker.told, tracker.quiet_s, tracker.limit_s
            rest.crowded = self._cluster.crowded
            self._cluster.end_turn(self._end or rest)

    def _look(self, request: Look) -> Evidence:
        """Take one snapshot of the whole job, on all its nodes."""
        member, tracker, cluster, began = self._member, self._tracker, self._cluster, self._life.now()
        cluster.post(request)
        own = member.look(request)
        answer = member.answer(request, own)
        try:
            evidence = cluster.pool(answer, own, request.crashed, self._check_still_quiet)
        except Moving as moving:
            tracker.heard(moving.answer.quiet_s, moving.answer.limit_s)
            raise
        finally:
            self._rest.took_s += self._life.now() - began
        self._check_still_quiet()
        answers = cluster.answers.values()
        if not request.crashed:
            tracker.heard(min(each.quiet_s for each in answers), max(each.limit_s for each in answers))
            tracker.note_deadline(evidence, began)
        member.adopt_attempt_number(answers)
        due = tracker.due()
        return replace(evidence, quiet_s=tracker.quiet_s, overdue=due.overdue or due.near_abort)

    def _look_again(self, first: Evidence, stalled: bool = False) -> Evidence:
        self._life.sleep(BETWEEN_LOOKS_S)
        return joined(first, self._look(Look(thorough=True, stalled=stalled)))

    def _check_still_quiet(self) -> None:
        if self._life.state is not Phase.POST_MORTEM and self._member.poll() != self._progress:
            raise Abandoned

    def _tell(self, report: Report, grade: Grade) -> None:
        self._cluster.post(KeepLead())  # only the node that still leads writes an incident
        told = self._tracker.told
        self._tracker.tell(replace(told, reports=(*told.reports, (grade, report.findings[0].cause))), report)
        self._rest.headline = self._messenger.note_headline(report)
        self._publisher.follow(self._tracker)


def _computes(evidence: Evidence) -> bool:
    """Return whether each of the last two snapshots of the job shows some thread running on a CPU."""
    looks = evidence.snapshots[-2:]
    return all(any(thread.state == "R" for each in look.processes for thread in each.threads) for look in looks)
