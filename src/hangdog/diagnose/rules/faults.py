"""Words exceptions and deaths for all the rules, and reports those that no other rule explains."""

import signal
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...libraries import cuda_allocator, message_of, torch_core, torch_data, users
from ...libraries.base import Meaning
from ...libraries.torch_data import MEMORY_FIX, SHARED_MEMORY_FIX
from ...model.base import Stack
from ...model.causes import Cause
from ...model.events import OomKill, TaskExit
from ...model.processes import Error, Exit, Process
from ...model.report import Finding, Location
from ...model.units import duration, size
from ..job import JobIndex
from ..logs.state import FROM_OUTSIDE, is_secondary
from ..wording.names import at, ending_text, past_name, place, process_name, ranks_name
from .base import Candidate, Tier, blame, from_events
from .context import RuleContext

START_UP_S = 60
LONGEST_HEADLINE = 240  # characters of an exception's text
OF_A_HELPER = ("thread", "future", "feeder")  # the kinds of error that end less than the process
OUT_OF_MEMORY = "a kill for lack of memory"  # the kind of fault that all such kills are

_BUS_FIX = (
    "see whether /dev/shm was full. If not, look for a mapped file, such as a data set, a checkpoint or a library, "
    "that was rewritten or whose file system failed while the job ran."
)
_CRASHED_FIX = "look at the native call on that line: check its arguments, and try another version of its library."
_CRASHED_SOMEWHERE_FIX = "run it again with `PYTHONFAULTHANDLER=1`, which prints the line at which it crashes."


def uncaught(process: Process) -> Error | None:
    return next((error for error in reversed(process.errors) if error.kind == "uncaught"), None)


def has_died(ending: Exit) -> bool:
    """Return whether a process ended badly, and not because it was asked to."""
    return not ending.asked and ending.code not in (0, -signal.SIGPIPE, *FROM_OUTSIDE)


def kind_of(fault: Error | Process) -> Hashable:
    """Return a key that is equal for exceptions, or exits, that are alike enough to be reported once."""
    if isinstance(fault, Error):
        return fault.type, *users(fault.stack)[:1]
    error = uncaught(fault)
    return kind_of(error) if error else (fault.exit and fault.exit.code, fault.rank is None)


def accounts_for(job: JobIndex, process: Process) -> tuple[Hashable, ...]:
    """Return keys for this process's death, and its OOM kill if any, so that neither is reported a second time."""
    return (kind_of(process), OUT_OF_MEMORY) if death_of(job, process).resource == "memory" else (kind_of(process),)


def raiser(job: JobIndex, process: Process, error: Error) -> str:
    names = {"thread": past_name(error.thread), "future": "a task", "feeder": "a queue's feeder thread"}
    return names.get(error.kind) or process_name(job, process)


def exception_finding(
    job: JobIndex,
    culprits: Sequence[Process],
    error: Error,
    then: str = "",
    evidence: Sequence[str | None] = (),
    fix: str = "mend the exception.",
    who: str = "",
) -> Finding:
    """Return a finding that says the culprits raised `error`. `then` is appended to its summary sentence."""
    who = who or (ranks_name(culprits) if len(culprits) > 1 else raiser(job, culprits[0], error))
    cause: Cause = "producer-gone" if error.kind in OF_A_HELPER else "rank-exception"
    if exhausted := message_of(error, Meaning.EXHAUSTED):
        cause, fix = "resource-exhausted", cuda_allocator.fix_for_sizes(error.message) or exhausted.fix
    summary, lines = f"{who} raised {_headline(error)}{then}", place(job, error.stack, "raised here", depth=3)
    if error.root and error.root.text not in error.text:
        summary += f", which began as {_headline(error.root)}"
        lines[1:1] = place(job, error.root.stack, "first raised here")
    whole = [f"in full: {error.text}"] if len(error.text) > LONGEST_HEADLINE else []
    return blame(job, cause, summary, culprits, lines, [*evidence, *whole], fix)


def _headline(error: Error) -> str:
    """Return an exception's text, cut at the end of a sentence if it is long, with the user's line that raised it."""
    text = error.text
    if len(text) > LONGEST_HEADLINE:
        text = text[: LONGEST_HEADLINE // 2].rpartition(". ")[0] or f"{text[:LONGEST_HEADLINE]}…"
    return text.rstrip(".") + at(error.stack)


@dataclass(frozen=True)
class Death:
    """An account of how a process ended and why, from its signal, the kernel's records and its memory use."""

    what: str  # `was killed by SIGKILL`
    stack: Stack = ()
    evidence: tuple[str, ...] = ()
    fix: str | None = None
    resource: str | None = None  # that ran out


def death_of(job: JobIndex, process: Process) -> Death:
    ending = process.exit
    if error := uncaught(process):
        return Death(f"raised {error.text}", error.stack)
    if process.outlives_its_groups:
        return Death("destroyed its process group")
    if ending is None and not oom_kill(job, process):
        return Death("died")
    ending = ending or Exit(-signal.SIGKILL)
    what = ending_text(ending)
    if ending.code == -signal.SIGBUS and process.multiprocessing and process.rank is None:
        why = "a worker sends its batches through shared memory, and a write to it gives a bus error once it is full"
        return Death(what, ending.stack, (why,), SHARED_MEMORY_FIX, "shared memory")
    if ending.code == -signal.SIGBUS:
        return Death(what, ending.stack, ("a bus error comes from a mapped file that cannot be used",), _BUS_FIX)
    if ending.code in (-signal.SIGSEGV, -signal.SIGILL, -signal.SIGFPE):
        fix = _CRASHED_FIX if users(ending.stack) else _CRASHED_SOMEWHERE_FIX
        return Death(what, ending.stack, ("that signal comes from a crash in native code",), fix)
    if ending.code not in (None, -signal.SIGKILL):
        return Death(what, ending.stack)
    growth = _growth(job, process)
    if kill := oom_kill(job, process):
        why = "the kernel recorded a kill for lack of memory"
        why += f", at the limit of {size(kill.limit)}" if kill.limit else ""
        return Death(what, ending.stack, (why, *growth), MEMORY_FIX, "memory")
    kind = "SIGKILL" if ending.code else "such an end"
    why = f"{kind} most often comes from the kernel's OOM killer, though none was recorded here"
    fix = "look for `Killed process` in `dmesg`; if it is there, use less memory."
    return Death(what, ending.stack, (why, *growth), fix)


def oom_kill(job: JobIndex, process: Process) -> OomKill | None:
    kills = (event for event in job.evidence.events if isinstance(event, OomKill))
    return next((kill for kill in kills if kill.pid in (None, process.pid) and kill.node in ("", process.node)), None)


def _growth(job: JobIndex, process: Process) -> tuple[str, ...]:
    """Return a sentence on how a process's memory grew after start-up, or nothing if it did not."""
    for series in job.evidence.history:
        if series.metric == "rss" and (series.node, series.pid) == (process.node, process.pid):
            points = [point for point in series.points if point[0] >= series.points[0][0] + START_UP_S]
            (start, first), (end, last) = (points[0], points[-1]) if points else ((0, 0), (0, 0))
            if last > first * 1.2:
                return (f"it had grown from {size(first)} to {size(last)} in {duration(end - start)}",)
    return ()


def death_finding(
    job: JobIndex,
    dead: Sequence[Process],
    then: str = "",
    waiter: Stack = (),
    evidence: Sequence[str | None] = (),
    fix: str = "find what ended it, in the last lines that it printed.",
    told: Error | None = None,
    who: str = "",
) -> Finding:
    """Return the finding for a worker, or ranks, that died. `told` is the exception of a process that noticed."""
    first, death = dead[0], death_of(job, dead[0])
    name, resource, fix = who or process_name(job, first), death.resource, death.fix or fix
    if not resource and told and (exhausted := message_of(told, Meaning.EXHAUSTED)):
        resource, fix = exhausted.text, exhausted.fix
    is_worker = first.rank is None and (first.multiprocessing or bool(waiter or told))
    cause: Cause = "resource-exhausted" if resource else "worker-died" if is_worker else "rank-exited"
    summary = f"{ranks_name(dead) if len(dead) > 1 else name} {death.what}"
    if resource:  # Only the kernel records a kill for lack of memory. Any other lack is inferred.
        summary += f" when {resource} ran out" if resource == "memory" else f", most likely as {resource} ran out"
    locations = place(job, death.stack, "failed here") + _exit_call(job, first)
    locations += place(job, waiter) + place(job, first.origin, "started here")
    lines = [f"{name} {death.what}", *evidence, *death.evidence]
    found = blame(job, cause, summary + then, dead, locations, lines, fix)
    found.quotes += told.quotes if told else ()
    return found


def _exit_call(job: JobIndex, process: Process) -> list[Location]:
    """Return the line at which a rank called `sys.exit`, unless that is only the end of its script."""
    stack = users(process.exit.called_at) if process.exit else ()
    is_early = any(each.function != "<module>" or job.source(each).loops for each in stack[:1])
    return place(job, stack, "exited here") if is_early else []


def _observed(processes: Iterable[Process]) -> Iterator[tuple[Process, Error | None]]:
    """Yield (process, exception) for each exception that ended a process, thread or task, or None for a death.

    Exceptions that only report another process's failure are left out.
    """
    for process in processes:
        for error in process.errors:
            if error.kind in ("uncaught", *OF_A_HELPER) and not is_secondary(error):
                yield process, error
        is_ours = process.rank is not None or process.multiprocessing
        if is_ours and process.exit and process.exit.code and has_died(process.exit) and not uncaught(process):
            yield process, None


def other_faults(context: RuleContext) -> Iterator[Candidate]:
    """Yield a low-priority finding for each distinct exception or process death, so that a report omits none."""
    first: dict[Hashable, tuple[Process, Error | None]] = {}
    # That a rank which was waiting fails at the time-out is no further fault.
    waited = {root.process.rank for root in context.waiting} if context.ending.remains else set()
    later = (process for process in context.ending.remains or () if context.job.rank_of(process) not in waited)
    for process, error in _observed((*context.job.now.processes, *later)):
        first.setdefault(kind_of(error or process), (process, error))
    aside = ["nothing shows whether this has a part in the trouble"]
    for kind, (process, error) in first.items():
        if error:
            yield Candidate(Tier.ASIDE, exception_finding(context.job, [process], error, evidence=aside), kind)
        else:
            yield Candidate(Tier.ASIDE, death_finding(context.job, [process], evidence=aside), kind)


def out_of_memory(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for an OOM kill. If the log names no rank, the one that the others wait for is blamed.

    In a live job the waits lead to any killed process that mattered, so there this finding has a low priority.
    """
    pids = {process.pid for process in context.job.now.processes}
    kills = [each for each in context.events(OomKill) if torch_core.may_be_in_a_job(each.name) or each.pid in pids]
    tasks = [each for each in context.events(TaskExit) if each.out_of_memory]
    if not kills and not tasks:
        return
    kill = kills[0] if kills else OomKill()
    victim = "a loader worker" if kill.name == torch_data.WORKER_NAME else "a process of the job"
    summary = f"memory ran out, and the kernel killed {victim}{f' (pid {kill.pid})' if kill.pid else ''}"
    evidence = [f"the limit was {size(kill.limit)}" if kill.limit else None, "whatever waits for it is a victim"]
    ranks = context.silent if kill.rank is None else [kill.rank]
    found = from_events("resource-exhausted", summary, [*kills[:2], *tasks[:1]], evidence, MEMORY_FIX, ranks)
    yield Candidate(Tier.ASIDE if context.job.evidence.lists_processes else Tier.FAILURE, found, OUT_OF_MEMORY)
