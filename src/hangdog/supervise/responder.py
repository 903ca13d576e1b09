"""What happens once there is a verdict: store the evidence, tell the user, try the remedies, decide on the end."""

from pathlib import Path

from ..model.evidence import Evidence
from ..model.grades import Grade, grade_of
from ..model.ranks import name_ranks
from ..model.report import Action, Report
from ..model.units import duration
from . import scheduler
from .crew import Crew, Ending
from .folder import RunFolder
from .messenger import Messenger
from .options import Options


class Responder:
    def __init__(self, options: Options, folder: RunFolder, messenger: Messenger) -> None:
        self.options = options
        self.messenger = messenger
        self._folder = folder

    def respond(self, report: Report, evidence: Evidence, crew: Crew, given_up: bool) -> Ending | None:
        """`given_up`: the quiet has outlasted --give-up-after, so --on-hang applies even to a stall."""
        incident, crashed = self._store(evidence), report.verdict == "crashed"
        grade = grade_of(report, evidence.overdue)
        stuck = grade >= Grade.LIKELY_OVERDUE
        if self.options.heal and (stuck or given_up or grade is Grade.STALLED):
            report.actions += crew.heal(evidence)
        healing = any(action.done for action in report.actions if action.kind == "heal")
        ends = (given_up or stuck or crashed) and not healing and self.options.on_hang != "report"
        # Nodes that cannot agree still give up together, each by its own clock.
        if ends and not (given_up or crashed) and (obstacle := crew.why_not_end()):
            report.actions.append(Action(self.options.on_hang, False, obstacle))
            ends = False
        shown = False
        if self.options.rescue and not healing and not crashed and (ends or stuck):
            self.messenger.show(report, incident)  # a large state takes a while to write
            shown = True
            report.actions.append(crew.rescue(evidence))
            crew.restarts.rescued |= report.actions[-1].done
        ending = self._decide(report, crew) if ends else None
        if ending and stuck:
            ending.verdict = "hung"
        self._announce(report, evidence, incident, shown)
        if grade is Grade.LIKELY and self.options.acts:
            self.messenger.say(f"nothing is done about it unless the quiet lasts {duration(crew.lookout.limit_s)}")
        return ending

    def respond_to_status(self, status: int, report: Report, crew: Crew) -> Ending | None:
        """The job has failed, and nothing says why."""
        if self.options.on_hang != "restart":
            return None
        self.messenger.headline = f"the job ended with status {status}"
        ending = self._decide(report, crew)
        self.messenger.say("; ".join([self.messenger.headline, *(action.text for action in report.actions)]))
        if any(action.kind == "give-up" for action in report.actions):
            self.messenger.notify("given-up", report)
        return ending

    def _decide(self, report: Report, crew: Crew) -> Ending:
        options, actions = self.options, report.actions
        requeues = options.requeue and (report.verdict != "crashed" or options.on_hang == "restart")
        may_requeue = requeues and scheduler.requeues_so_far() < options.max_restarts
        if options.on_hang == "restart":
            elsewhere = "a node is faulty" if may_requeue and report.faulty_nodes else None
            if obstacle := crew.why_not_restart() or elsewhere:
                actions.append(Action("restart", False, f"no node is restarted: {obstacle}"))
            else:
                rescued = any(action.kind == "rescue" and action.done for action in actions)
                actions.append(crew.restarts.plan(report, rescued or crew.has_saved()))
                restart = actions[-1].kind == "restart" and actions[-1].done
                return Ending(report.verdict, self.messenger.headline, restart, requeue=restart and may_requeue)
        if report.verdict != "crashed":
            actions.append(Action("kill", True, "ending every process of the job"))
        if requeues:
            text = "asking Slurm to requeue the job" if may_requeue else "all requeues are used up"
            actions.append(Action("requeue", may_requeue, text))
        return Ending(report.verdict, self.messenger.headline, restart=False, requeue=may_requeue)

    def record(self, report: Report, evidence: Evidence) -> None:
        """An incident that calls for no action of ours."""
        self._announce(report, evidence, self._store(evidence), shown=False)

    def _store(self, evidence: Evidence) -> Path | None:
        try:
            return self._folder.open_incident(evidence)
        except Exception as error:  # whatever it is, the user must still be told
            reason = getattr(error, "strerror", None) or error
            self.messenger.say(f"could not store the incident in {self._folder.path}: {reason}")
            return None

    def _announce(self, report: Report, evidence: Evidence, incident: Path | None, shown: bool) -> None:
        if evidence.healed and report.actions[0].done:
            ranks, where = report.findings[0].ranks, f" ({incident})" if incident else ""
            self.messenger.say(f"healed{f' {name_ranks(ranks)}' if ranks else ''}: {report.actions[0].text}{where}")
            self.messenger.notify("recovered", report)
        else:
            if shown:
                for action in report.actions:
                    self.messenger.say(f"{action.kind}{'' if action.done else ' not done'}: {action.text}")
            else:
                self.messenger.show(report, incident)
            if report.faulty_nodes:
                self.messenger.say(f"faulty nodes: --exclude={','.join(report.faulty_nodes)}")
            if any(action.kind == "give-up" for action in report.actions):
                self.messenger.notify("given-up", report)
            elif report.verdict == "hung" or report.verdict == "stalled" or report.verdict == "crashed":
                self.messenger.notify(report.verdict, report)
        if incident:
            try:
                self._folder.close_incident(incident, report, evidence)
            except Exception as error:  # whatever it is, the job must still be ended or restarted
                self.messenger.say(f"could not finish {incident}: {getattr(error, 'strerror', None) or error!r}")
