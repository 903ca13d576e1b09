"""Writes a proof, or what stands in its way, into a report."""

from ...libraries.base import Role
from ...model.report import Report
from ..job import Actor, JobIndex
from ..wording.names import at, sentence, thread_name
from .assumptions import NO_OUTSIDER, Guess
from .still_world import Obstacle
from .verdict import Proof


def state(job: JobIndex, proof: Proof, report: Report) -> None:
    """Write into a report whether a hang was proved, and on which assumptions. Its findings must already be set."""
    if proof.grade:
        report.verdict, report.likely_hung = ("hung", False) if proof.grade == "hung" else ("stalled", True)
        guesses = {each.guess for each in proof.obstacles}
        report.assumed = [*(each.for_report() for each in Guess if each in guesses), NO_OUTSIDER]
        report.assumptions = [each.text for each in report.assumed]
    elif proof.watchdog and proof.watchdog_is_known:
        report.verdict, report.way_out = "stalled", sentence(_watchdog(job, proof.watchdog))
        return
    if report.findings and (reason := _why_not_proved(job, proof)):
        report.findings[0].evidence.append(f"Not proved, as {reason}.")


def _watchdog(job: JobIndex, actor: Actor) -> str:
    name = thread_name(job, actor)
    if actor.process.alarm and actor.is_main:
        return f"{name} has an alarm or a timer set, which may end the wait"
    if actor.role is Role.WATCHDOG or (actor.is_main and actor.thread.subjects):
        return (
            f"{name} ({actor.process.name}) has a time limit{at(actor.thread.stack)}, and may then end the stuck part"
        )
    return f"{name}{at(actor.thread.stack)} can signal, end or replace a process, as a watchdog does"


def _why_not_proved(job: JobIndex, proof: Proof) -> str | None:
    if proof.watchdog:
        return f"{_name(job, proof.watchdog)} is alive, and nothing shows that it will not end the stuck part"
    if proof.gap:
        return proof.gap.value
    return next(filter(None, (_obstacle(job, each) for each in proof.obstacles)), None)


def _obstacle(job: JobIndex, obstacle: Obstacle) -> str | None:
    guess, actor = obstacle
    if actor is None:
        return None
    if guess is Guess.ACTIVE_THREAD:
        return f"{_name(job, actor)}{at(actor.thread.stack)} is still active"
    if guess is Guess.HANDLERS:
        return f"{_name(job, actor)} has signal handlers or hooks of its own"
    if guess is Guess.KERNEL_TIMERS:
        return f"{_name(job, actor)} has a descriptor for which the kernel may keep a timer"
    return f"{_name(job, actor)} could be seen only from outside"


def _name(job: JobIndex, actor: Actor) -> str:
    return thread_name(job, actor) + (f" ({actor.process.name})" if actor.is_main else "")
