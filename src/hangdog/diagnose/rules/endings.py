"""Describes how a log ends where no exception or wait explains it: an exit code, an unknown error, or a limit."""

from collections.abc import Iterator

from ...libraries import message_of
from ...libraries.base import Meaning
from ...model.events import Cancelled, Complaint, Milestone, Step, StoreTimeout, TaskExit
from ...model.processes import Error, Exit, Process
from ...model.report import Finding
from ...model.units import duration
from ..logs.state import SHORT_SILENCE_S, UNPROVOKED
from .base import Candidate, Tier, from_events
from .context import RuleContext
from .faults import death_finding

MOST_COMPLAINTS = 3
HOUR_S = 3600
WIDEST_TIME_ZONE_S = 14 * HOUR_S

_ENDED = {
    "time-limit": "ran into its time limit",
    "cancelled": "was cancelled",
    "preempted": "was pre-empted",
    "interrupted": "was interrupted",
    "finished": "finished",
}
_MORE_LOGS = "give `hangdog explain` every node's log, and `dmesg -T`."
_NOT_UNDERSTOOD = "read the log from that line on. If that does not explain it, {}"


def how_it_ended(context: RuleContext) -> str:
    """Return a phrase such as `the job was cancelled 4 s after its last step`, or "" if the log does not say."""
    ending, quiet_s = context.ending, context.job.evidence.quiet_s
    if not ending.ended_by:
        return ""
    what = f"the job {_ENDED[ending.ended_by]}"
    if not (cancel := ending.cancellation):
        return what
    what += f" by {cancel.reason}" if cancel.reason.startswith("SIG") else ""
    if ending.was_moving and quiet_s is not None:
        return f"{what} {duration(quiet_s)} after its last step: it was still moving"
    if quiet_s is not None:
        talking = cancel.silent_s is not None and cancel.silent_s < SHORT_SILENCE_S
        return f"{what} after {duration(quiet_s)} " + (
            "without a step, while still printing" if talking else "of silence"
        )
    if cancel.silent_s is not None:
        return f"{what} {duration(cancel.silent_s)} after the last line that it printed"
    return f"{what}, and no time stamps show whether it was still moving then"


def launcher_exit(context: RuleContext) -> Iterator[Candidate]:
    """Report a launcher's or a shell's message that a process failed, where it does not say which rank that was."""
    ending, joins = context.ending, context.events(StoreTimeout)
    if not (ended := ending.task_failure) or ended.code is None:
        return
    dead = Process(-1, exit=Exit(ended.code, quotes=ended.quotes))
    waited = [each for each in joins if each.order > ended.order or each.joined is None]
    # A wait at the rendezvous that was not yet long, or a time-out that came later, follows from a kill.
    explains_waits = ended.code in UNPROVOKED and bool(waited or ending.victims or ending.timed_out)
    then = ", before all the ranks had joined" if waited else ", and then the ranks waited in vain"
    who = f"srun's task {ended.tasks[0]} on {ended.node}" if ended.tasks else "a process of the job"
    found = death_finding(context.job, [dead], then if explains_waits else "", who=who)
    found.processes, found.quotes = [], [*found.quotes, *(quote for each in waited[:1] for quote in each.quotes)]
    yield Candidate(Tier.FAULT if explains_waits else Tier.POSITION, with_complaints(context, found))


def with_complaints(context: RuleContext, found: Finding) -> Finding:
    """Return the finding about a process's death, with the log's unrecognised error lines added as evidence."""
    complaints = _complaints(context)
    found.evidence += [f"The log also says: {each.text}" for each in complaints]
    found.quotes = [*(quote for each in complaints for quote in each.quotes), *found.quotes]
    return _if_exhausted(found, complaints)


def _complaints(context: RuleContext) -> list[Complaint]:
    """Return the log's few gravest lines that sound like errors and are in no known format, each once."""
    ordered = sorted(context.events(Complaint), key=lambda each: (not each.grave, not each.at_the_end, each.order))
    return list({each.text: each for each in ordered}.values())[:MOST_COMPLAINTS]


def _if_exhausted(found: Finding, complaints: list[Complaint]) -> Finding:
    for each in complaints:
        if message := message_of(Error("logged", "", each.text), Meaning.EXHAUSTED):
            found.cause, found.fix = "resource-exhausted", message.fix
    return found


def error_not_understood(context: RuleContext) -> Iterator[Candidate]:
    """Report an error line in no known format, if no progress follows it."""
    ending = context.ending
    if ending.was_moving or context.job.evidence.overdue:
        return
    if complaints := [each for each in _complaints(context) if each.grave or not ending.ended_by]:
        summary = f"the log has an error that hangdog does not understand: {complaints[0].text}"
        fix = _NOT_UNDERSTOOD.format(context.next_step())
        found = from_events("unknown", summary, complaints, ["no step follows it"], fix)
        yield Candidate(Tier.POSITION, _if_exhausted(found, complaints) if ending.failed else found)


def nothing_shown(context: RuleContext) -> Iterator[Candidate]:
    """Yield a last-resort finding that says how little is known, such as that the log just stops after a step."""
    evidence, ending = context.job.evidence, context.ending
    if evidence.has_kernel_state:
        if context.stopped:
            summary, fix = "nothing shows what the job waits for", context.next_step("run `py-spy dump --pid PID`.")
            yield Candidate(Tier.POSITION, from_events("unknown", summary, [], [summary], fix))
        return
    last = [event for event in evidence.events if isinstance(event, Step | Milestone)][-1:]
    ends = [event for event in evidence.events if isinstance(event, Cancelled | TaskExit)]
    fix = context.next_step()
    if ending.finished and evidence.overdue and ends:
        summary = f"the job said that it was done, and was still there {duration(evidence.quiet_s or 0)} later"
        yield Candidate(Tier.POSITION, from_events("exit-blocked", summary, [*last, *ends], [summary], fix))
    elif ending.failed:
        summary = "the job was ended or failed, and the log does not say why"
        yield Candidate(Tier.POSITION, from_events("unknown", summary, ends, [], _MORE_LOGS))
    elif not ending.finished and not ending.was_moving:
        found = from_events("unknown", how_it_ended(context) or _how_it_stops(context), [*last, *ends], [], fix)
        yield Candidate(Tier.POSITION, _with_what_came_last(context, found))


def _how_it_stops(context: RuleContext) -> str:
    evidence = context.job.evidence
    if evidence.overdue:
        return f"the log shows no step for {duration(evidence.quiet_s or 0)}, and no reason"
    if context.job.steps:
        return "the log stops with no error after its last step, and does not show whether the job went on"
    return "the log shows neither a step nor an error that hangdog knows, so it cannot tell how the job fared"


def _with_what_came_last(context: RuleContext, found: Finding) -> Finding:
    found.quotes += [quote for _, error in context.ending.victims[:1] for quote in error.quotes]
    if cancel := context.ending.cancellation:
        found.quotes = list(dict.fromkeys([*cancel.last_line, *found.quotes]))
        seconds = context.job.evidence.quiet_s or cancel.silent_s or 0
        if HOUR_S <= seconds <= WIDEST_TIME_ZONE_S + SHORT_SILENCE_S and seconds % HOUR_S < SHORT_SILENCE_S:
            found.evidence.append("That is close to whole hours: check that the two lines are in one time zone.")
    if context.job.evidence.overdue:
        found.evidence += [f"The log also says: {each.text}" for each in _complaints(context)]
    return found
