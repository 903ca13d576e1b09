"""What the job printed last, where that explains why it stopped or why one rank fell out of step."""

from ...libraries import is_users
from ...model.causes import Cause
from ...model.events import Absent, Milestone, Prompt, Step
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..frames import short
from ..job import JobIndex
from ..names import at, ending_text, error_text, past_name, place, process_name
from ..proof.graph import Graph
from . import uneven
from .base import WHILE_IT_HANGS, blame, exhausted, quoting
from .deaths import why_it_died
from .departure import SAME_WAY_OUT
from .holdups import BREAKPOINT_FIX, PROMPT_FIX


def finding(job: JobIndex, graph: Graph, waits: list[Finding]) -> Finding | None:
    if prompts := [event for event in job.evidence.events if isinstance(event, Prompt)]:
        return _prompt(job, prompts[-1])
    if waits and waits[0].cause not in ("unknown", "collective-mismatch"):
        return None
    absent = [event for event in job.evidence.events if isinstance(event, Absent)]
    waiting = {root.process.rank for root in job.roots if graph.waits[root].operation}
    odd = {rank for each in absent for rank in each.ranks} or {rank for each in waits[:1] for rank in each.ranks}
    suspects = [p for rank, p in job.ranks.items() if rank in odd or (waiting and rank not in waiting)]
    found = _raised(job, suspects) or _ran_out(job, suspects) or _lost_helper(job, bool(waits))
    if found or not absent:
        return found
    summary = f"{name_ranks(odd)} did not come to a call that the others made"
    found = quoting(job, "unknown", summary, absent, [f"torch itself names {name_ranks(odd)}"], WHILE_IT_HANGS)
    found.ranks = sorted(odd)
    return None if waits and waits[0].cause != "unknown" else found


def cannot_exit(job: JobIndex) -> Finding | None:
    """Of a job that said it was done. Only an exit handler has no program beneath it."""
    for root in job.roots:
        stack = root.thread.stack
        if stack and not any(is_users(frame.file) or frame.function == "<module>" for frame in stack):
            summary = f"{process_name(job, root.process)} has finished its work and cannot exit"
            evidence = [f"it is in an exit handler, at {short(stack[-1])}"]
            fix = "close whatever registered that handler before the script ends, with a time-out."
            return blame(job, "exit-blocked", summary, [root.process], place(job, stack), evidence, fix)
    return None


def _prompt(job: JobIndex, prompt: Prompt) -> Finding:
    who = "the job" if prompt.rank is None else f"rank {prompt.rank}"
    summary = (
        f"{who} is {'in a debugger' if prompt.debugger else 'at a prompt'}{at(prompt.stack)}, waiting for an answer"
    )
    fix = BREAKPOINT_FIX if prompt.debugger else PROMPT_FIX
    found = quoting(job, "awaiting-input", summary, [prompt], ["no step follows its prompt"], fix)
    found.ranks, found.locations = [] if prompt.rank is None else [prompt.rank], place(job, prompt.stack)
    return found


def _raised(job: JobIndex, suspects: list[Process]) -> Finding | None:
    raised = [(process, error) for process in suspects for error in process.errors[-1:] if error.kind != "feeder"]
    if not raised or all(process.errors for process in job.ranks.values()):
        return None
    process, error = raised[0]
    resource = exhausted(error)
    summary = f"rank {process.rank} raised {error_text(error)}{at(error.stack)}, and fell out of step with the others"
    fix = resource[1] if resource else "mend the exception, and let it end the job instead of catching it on one rank."
    evidence = ["it is the last thing that this rank printed before the others timed out"]
    locations = place(job, error.stack, "raised here", depth=3)
    return blame(
        job, "resource-exhausted" if resource else "rank-exception", summary, [process], locations, evidence, fix
    )


def _ran_out(job: JobIndex, suspects: list[Process]) -> Finding | None:
    ranks = {process.rank for process in suspects}
    said = [event for event in job.evidence.events if isinstance(event, Milestone) and event.rank in ranks]
    last = {step.rank: step for step in job.steps if step.rank is not None and step.unit != "epoch"}
    short: list[Milestone | Step] = [each for each in said if each.kind == "data-ended"]
    short += [step for rank, step in last.items() if rank in ranks and _is_shorter(step, list(last.values()))]
    if not (told := short or said) or len({each.rank for each in told}) == len(job.ranks):
        return None
    culprits = sorted({each.rank for each in told if each.rank is not None})
    summary = f"{name_ranks(culprits)} {'came to the end of its data' if short else 'finished'}"
    summary += " while the other ranks went on to another collective"
    evidence = [f"{name_ranks(culprits)} said so, and the others then waited"]
    cause: Cause = "uneven-data" if short else "rank-exited"
    found = quoting(job, cause, summary, [*told, *said], evidence, uneven.FIX if short else SAME_WAY_OUT)
    found.ranks = culprits
    return found


def _is_shorter(step: Step, everyones: list[Step]) -> bool:
    return step.count == step.total and any((other.total or 0) > step.count for other in everyones)


def _lost_helper(job: JobIndex, waiting: bool) -> Finding | None:
    """A worker or a thread failed, and no step came after it."""
    last_step = max((step.time for step in job.steps), default=float("-inf"))
    for process in job.now.processes:
        name = process_name(job, process)
        if process.multiprocessing and process.exit and (waiting or process.exit.time > last_step):
            death = why_it_died(job, process)
            what = next((f"raised {error_text(error)}" for error in process.errors[-1:]), ending_text(process.exit))
            locations = [each for error in process.errors[-1:] for each in place(job, error.stack, "failed here")]
            cause: Cause = "resource-exhausted" if death.resource else "worker-died"
            evidence, fix = [f"{name} {what}", *death.evidence], death.fix or "mend what ended the worker."
            return blame(job, cause, f"{name} {what}, and the job went no further", [process], locations, evidence, fix)
        for error in process.errors:
            resource, dropped = exhausted(error), error.kind == "feeder"
            stopped = waiting or job.evidence.overdue or (error.time > last_step and (resource or dropped))
            if error.kind in ("feeder", "thread") and stopped:
                who = "a queue's feeder thread" if dropped else past_name(error.thread)
                summary = f"{who} raised {error_text(error)}{at(error.stack)}, and the job went no further"
                fix = resource[1] if resource else "mend the exception, and pass such failures on to whoever waits."
                evidence = ["whoever waits for what it was to deliver is never told"]
                locations = place(job, error.stack, "raised here")
                cause = "resource-exhausted" if resource else "producer-gone"
                return blame(job, cause, summary, [process], locations, evidence, fix)
    return None
