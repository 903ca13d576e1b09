"""Puts a proof, or what stands in its way, into a report."""

from ...libraries.base import Role
from ...model.report import Report
from ..job import Actor, JobIndex
from ..wording.names import at, sentence, thread_name
from .assumptions import Assumption
from .verdict import Proof

_DOUBTS = {
    Assumption.UNSEEN_SIGNALS: "its alarms and signal handlers were not seen",
    Assumption.UNSEEN_RECORDS: "the Flight Recorder does not show how far every rank has come",
    Assumption.NOT_SEARCHED: "the callbacks that a live thread could run were not seen",
}


def state(job: JobIndex, proof: Proof, report: Report) -> None:
    """Set the verdict, where the proof gives one, and what goes with it. The findings must be there already."""
    if proof.grade:
        report.verdict, report.likely_hung = ("hung", False) if proof.grade == "hung" else ("stalled", True)
        made = sorted(proof.assumptions, key=lambda each: (each.basis, each.name))
        report.assumed = [each.for_report() for each in made]
        report.assumptions = [each.text for each in made]
    elif proof.way_out and proof.way_out_is_known:
        report.verdict, report.way_out = "stalled", sentence(_way_out(job, proof.way_out))
    elif report.findings and (obstacle := _obstacle(job, proof)):
        report.findings[0].evidence.append(f"Not proved, as {obstacle}.")


def _way_out(job: JobIndex, actor: Actor) -> str:
    name = thread_name(job, actor)
    if actor.process.alarm and actor.is_main:
        return f"{name} has an alarm or a timer set, which may end the wait"
    if actor.role is Role.WATCHDOG or (actor.is_main and actor.thread.subjects):
        return (
            f"{name} ({actor.process.name}) has a time limit{at(actor.thread.stack)}, and may then end the stuck part"
        )
    return f"{name}{at(actor.thread.stack)} can signal, end or replace a process, as a watchdog does"


def _obstacle(job: JobIndex, proof: Proof) -> str | None:
    if actor := proof.way_out:
        program = f" ({actor.process.name})" if actor.is_main else ""
        return f"{thread_name(job, actor)}{program} is alive, and nothing shows that it will not end the stuck part"
    return _DOUBTS[proof.doubt] if proof.doubt else None
