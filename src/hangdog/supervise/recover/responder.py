"""Responds to a verdict: it stores the evidence, tells the user, tries the remedies, and may end the job."""

import contextlib
import logging
from pathlib import Path

from msgspec.structs import replace

from ...cluster.coordinator import Coordinator
from ...cluster.messages import End, Heal
from ...deadline import CallAbandoned
from ...model.evidence import Evidence
from ...model.grades import Grade, grade_of
from ...model.nodes import name_nodes
from ...model.ranks import name_ranks
from ...model.report import Action, Report
from ...model.units import duration
from ...report import words
from ...runfolder.folder import RunFolder
from ..detect.member import Member
from ..detect.tracker import Due, StallTracker
from ..lifecycle import Lifecycle
from ..options import Options
from ..output.messenger import Messenger
from ..process.scheduler import Requeues
from .restarts import Restarts
from .save_policy import SavePolicy

log = logging.getLogger(__name__)


class Responder:
    """Acts on each diagnosis: stores and prints it, tries the remedies, and decides to end or restart the job."""

    def __init__(
        self,
        options: Options,
        folder: RunFolder,
        *,
        life: Lifecycle,
        tracker: StallTracker,
        cluster: Coordinator,
        member: Member,
        saves: SavePolicy,
        restarts: Restarts,
        requeues: Requeues,
        messenger: Messenger,
    ) -> None:
        self._options, self._member, self._folder, self._requeues = options, member, folder, requeues
        self._life, self._tracker, self._cluster = life, tracker, cluster
        self._messenger, self._restarts, self._saves = messenger, restarts, saves
        self._shown = False  # the report at hand

    def respond(self, report: Report, evidence: Evidence, due: Due) -> End | None:
        """Report a diagnosis and try the remedies. Return the decision to end or restart the job, or None to go on."""
        incident, grade = self._store(report, evidence), grade_of(report, due.overdue)
        self._note_suspects(report)
        stuck, crashed = grade >= Grade.LIKELY_OVERDUE, report.verdict == "crashed"
        ends = (stuck or crashed or due.given_up) and self._options.on_hang != "report"
        # Nodes that cannot agree still give up together, each by its own clock.
        obstacle = self._cluster.why_not_end() if ends and not (crashed or due.given_up) else None
        is_running = not crashed or (
            self._life.is_watching and bool(self._cluster.silent)
        )  # on the nodes that are left
        goes_on = is_running and self._try_remedies(report, incident, due, _lost_ranks(evidence))
        if (earlier := self._tracker.told.rescue or (crashed and self._saves.last)) and earlier not in report.actions:
            report.actions.append(earlier)
        if obstacle and not goes_on:
            report.actions.append(Action(self._options.on_hang, False, obstacle))
        end = self._decide(report, stuck) if ends and not (goes_on or obstacle) else None
        self._announce(report, evidence, incident)
        if grade is Grade.LIKELY and self._options.acts and not report.actions:
            self._messenger.say(f"nothing is done about it unless the quiet lasts {duration(self._tracker.limit_s)}")
        return self._carry_out(end)

    def respond_to_status(self, status: int, report: Report) -> End | None:
        """Decide whether to restart a job that has failed with this exit status, where nothing says why."""
        if self._options.on_hang != "restart":
            return None
        self._messenger.headline = f"the job ended with status {status}"
        end = self._decide(report, stuck=False)
        self._messenger.say("; ".join([self._messenger.headline, *(action.text for action in report.actions)]))
        if any(action.kind == "give-up" for action in report.actions):
            self._messenger.notify("given-up", report)
        return self._carry_out(end)

    def respond_to_drill(self) -> End | None:
        """Decide to restart a job that has been saved for `--drill`, unless some node cannot be told."""
        if self._cluster.why_not_restart() or self._cluster.lost:
            return None
        self._messenger.headline = "starting the job again for the drill"
        self._messenger.say(self._messenger.headline)
        return self._restarts.with_counts(End("healthy", self._messenger.headline, restart=True))

    def record(self, report: Report, evidence: Evidence) -> None:
        """Store a report and its evidence in the run folder and tell the user, without acting on the job."""
        self._announce(report, evidence, self._store(report, evidence))

    def _note_suspects(self, report: Report) -> None:
        """Count as faulty each node that was suspected in an earlier attempt too."""
        if report.suspect_nodes:
            attempt = f"{self._cluster.identity.launch}/{self._restarts.attempt}"
            with contextlib.suppress(OSError):
                again = self._life.finish(self._folder.note_suspects, report.suspect_nodes, attempt)
                report.faulty_nodes = sorted({*report.faulty_nodes, *again})

    def _try_remedies(self, report: Report, incident: Path | None, due: Due, lost: set[int]) -> bool:
        """Replace stuck DataLoader workers or save the state, as the options ask. Return whether the job can go on."""
        tracker, progress, kind = self._tracker, self._tracker.pulse.progress, "heal"
        grade = grade_of(report, due.overdue)
        all_are_due = grade >= Grade.LIKELY_OVERDUE or due.given_up or due.near_abort or report.verdict == "crashed"
        heals = grade is Grade.STALLED or (due.given_up if grade is Grade.WAY_OUT else all_are_due)
        tracker.told = replace(tracker.told, remedied=tracker.told.remedied or all_are_due)
        try:
            if self._options.heal and heals:
                report.actions += self._member.heal()
                report.actions += self._cluster.order(Heal(), self._cluster.others, self._cluster.answer_s)
                if any(action.done for action in report.actions):
                    return True
            if self._options.rescue and all_are_due and not tracker.told.rescue:
                self._messenger.show(report, incident)  # a large state takes a while to write
                self._shown, kind = True, "rescue"
                report.actions.append(action := self._saves.save_hung(lost))
                tracker.told = replace(tracker.told, rescue=action if action.done else None)
                return self._member.poll() != progress
        except CallAbandoned:
            report.actions.append(Action(kind, False, "called off, since the job has ended or was told to"))
        return False

    def _decide(self, report: Report, stuck: bool) -> End:
        options, actions, restarts = self._options, report.actions, self._restarts
        has_state = bool(self._tracker.told.rescue or (self._saves.last and self._saves.last.done))
        saved = has_state or any(each.saved for each in self._cluster.answers.values())  # by the job, on any node
        is_kept = has_state and options.resume
        requeues = options.requeue and (report.verdict != "crashed" or options.on_hang == "restart")
        if requeues and is_kept:
            self._requeues.note_progress()
        may_requeue = requeues and self._requeues.used < options.max_restarts
        end = End("hung" if stuck else report.verdict, self._messenger.headline, restart=False, requeue=may_requeue)
        end.lost, end.faulty = sorted(self._cluster.lost), restarts.faulty_of(report, self._cluster.answers)
        is_stuck_with_it = may_requeue and end.faulty and not self._cluster.identity.may_change
        obstacle = self._cluster.why_not_restart() or (is_stuck_with_it and "a node is faulty")
        if options.on_hang == "restart" and not obstacle:
            actions.append(restarts.plan(report, saved=saved, is_kept=is_kept))
            end.restart = actions[-1].kind == "restart" and actions[-1].done
            end.requeue &= end.restart
            if end.restart and end.lost:
                actions[-1].text += f", if there are enough nodes without {name_nodes(end.lost)}"
        else:
            if options.on_hang == "restart":
                actions.append(Action("restart", False, f"no node is restarted: {obstacle}"))
            if report.verdict != "crashed":
                actions.append(Action("kill", True, "ending every process of the job"))
            if requeues:
                text = "asking Slurm to requeue the job" if may_requeue else "all requeues are used up"
                actions.append(Action("requeue", may_requeue, text))
        return restarts.with_counts(end)

    def _carry_out(self, end: End | None) -> End | None:
        if end:
            log.info("decided to %s the job", "restart" if end.restart else "end")
        # This comes before the others hear: with --kill-on-bad-exit, the first that exits ends us all.
        if end and end.requeue and not end.restart and (failure := self._requeues.request(end.faults)):
            self._messenger.say(failure)
        return end

    def _store(self, report: Report, evidence: Evidence) -> Path | None:
        self._shown = False
        try:
            incident = self._life.finish(self._folder.open_incident, evidence)
        except Exception as error:  # whatever it is, the user must still be told
            self._complain(f"could not store the incident in {self._folder.path}", error)
            return None
        log.info("incident %s: %s %s", incident.name, words.title(report), words.timing(report))
        return incident

    def _announce(self, report: Report, evidence: Evidence, incident: Path | None) -> None:
        for action in report.actions:
            log.info("%s: %s", words.outcome(action), action.text)
        if evidence.healed and report.actions[0].done:
            ranks, where = report.findings[0].ranks, f" ({incident})" if incident else ""
            self._messenger.say(f"healed{f' {name_ranks(ranks)}' if ranks else ''}: {report.actions[0].text}{where}")
            self._messenger.notify("recovered", report)
        else:
            self._messenger.announce(report, incident, self._shown)
        try:
            if incident:
                self._life.finish(self._folder.close_incident, incident, report, evidence)
        except Exception as error:  # whatever it is, the job must still be ended or restarted
            self._complain(f"could not finish {incident}", error)

    def _complain(self, text: str, error: Exception) -> None:
        log.warning(text, exc_info=error)
        self._messenger.say(f"{text}: {getattr(error, 'strerror', None) or repr(error)}")


def _lost_ranks(evidence: Evidence) -> set[int]:
    """Return the ranks that no node has shown, if some node is silent."""
    if not any(look.silent_nodes for look in evidence.snapshots[-1:]):
        return set()
    processes = evidence.snapshots[-1].processes
    world = max((process.world_size or 0 for process in processes), default=0)
    return set(range(world)).difference(*(process.ranks for process in processes))
