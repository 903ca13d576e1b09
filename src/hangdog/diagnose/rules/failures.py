"""Finds the first failure in a job or a rank that has died, rather than the peers and launchers that noticed."""

import re
import signal
from collections.abc import Iterator

from msgspec.structs import replace

from ... import libraries
from ...libraries import c10d, cpython, gloo, message_of, torch_data, users
from ...libraries.base import Meaning
from ...model.base import Stack
from ...model.processes import Error, Exit, Process
from ...model.report import Finding, Location
from ...model.threads import Thread
from ..job import JobIndex
from ..logs.order import when
from ..logs.state import is_secondary
from ..proof.waits.members import called
from ..wording.names import at, place, process_name, ranks_name
from . import uneven
from .base import Candidate, Tier, blame
from .context import RuleContext
from .endings import with_complaints
from .exiting import exit_finding, held_back
from .faults import accounts_for, death_finding, exception_finding, has_died, kind_of, uncaught

_WORKER_FIX = "find what ended the worker; `num_workers=0` shows a crash in the dataset directly."
_HELPER_FIX = "find what ended the worker, in the last lines that it printed."


def library_message(context: RuleContext) -> Iterator[Candidate]:
    """Report the job's first exception if it is a library's message that names the cause."""
    job = context.job
    processes = (*context.essential, *(root.process for root in context.not_in_collective))
    raised = [(each, error) for each in processes if (error := uncaught(each))] or context.ending.victims
    if not raised:
        return
    process, error = min(raised, key=lambda pair: when(pair[1]))
    if message := message_of(error, Meaning.DIAGNOSIS):
        culprits = [process] if message.cause == "gpu-fault" else []  # of the others, it is only the one that noticed
        evidence = [f"{process_name(job, process)} raised {error.text}"]
        found = blame(job, message.cause, message.text, culprits, place(job, error.stack), evidence, message.fix)
        found.quotes = list(error.quotes)
        yield Candidate(Tier.STATED, found, kind_of(error))


def healed_worker(context: RuleContext) -> Iterator[Candidate]:
    """Report the death of a loader worker that the job has already replaced."""
    if not context.ending.healed:
        return
    job, (process, remedy) = context.job, context.ending.healed
    if worker := next((each for each in job.children(process) if each.pid in remedy.dead), None):
        found = death_finding(job, [worker], waiter=remedy.stack, fix=_WORKER_FIX)
        yield Candidate(Tier.FAILURE, found, explains=accounts_for(job, worker))
    else:
        summary, locations = f"{process_name(job, process)} lost a worker or a batch", place(job, remedy.stack)
        yield Candidate(Tier.FAILURE, blame(job, "worker-died", summary, [process], locations, [summary], _WORKER_FIX))


def first_failure(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for the exception or signal that began a crash. A bare non-zero exit status gives none."""
    if not (failed := _failed(context)):
        return
    job, process = context.job, failed[0]
    error, ending, explains = uncaught(process), process.exit, accounts_for(job, process)
    if error and (starved := _starved_worker(job, process, error)):
        who, then = process_name(job, starved[0]), " while it sent a batch"
        evidence = [f"{process_name(job, process)} then raised {error.text}"]
        found = exception_finding(job, [starved[0]], starved[1], then, evidence, who=who)
        found.locations = place(job, error.stack)
        explains += (kind_of(starved[1]),)
    elif error and (worker := _dead_worker(job, process, error)):
        evidence = [f"{process_name(job, process)} then raised {error.text}"]
        message = message_of(error, Meaning.WORKER_GONE)
        fix = (message and message.fix) or (_WORKER_FIX if torch_data.is_loader_worker(worker) else _HELPER_FIX)
        found = death_finding(job, [worker], "", error.stack, evidence, fix, told=error)
        explains += accounts_for(job, worker)
    elif error:
        found = _raised(context, failed, error)
        explains += tuple(kind_of(each) for each in _raised_alike(failed, error))
    elif ending and ending.code == -signal.SIGABRT and ending.native and called(ending.stack) is not None:
        found = _aborted_by_gloo(job, process, ending.stack)
    else:
        found = with_complaints(context, _ended(context, process, context.exited))
    found.locations = found.locations or _noticed_at(context)
    yield Candidate(Tier.FAILURE, found, kind_of(process), explains)


def _starved_worker(job: JobIndex, process: Process, error: Error) -> tuple[Process, Error] | None:
    """Return the worker, with its exception, that broke off sending a batch for lack of a resource."""
    errors = ((each, own) for each in job.children(process) for own in each.errors if own.kind == "feeder")
    starved = (pair for pair in errors if message_of(pair[1], Meaning.EXHAUSTED))
    return next(starved, None) if torch_data.lost_its_worker(error) or cpython.RESOURCE_SHARER.on(error.stack) else None


def _raised_alike(failed: list[Process], error: Error) -> list[Process]:
    return [each for each in failed if (own := uncaught(each)) and own.gist == error.gist]


def _raised(context: RuleContext, failed: list[Process], error: Error) -> Finding:
    """Return the finding for the first exception. If every rank raised it, no rank is blamed."""
    job, first, alike = context.job, failed[0], [each for each in _raised_alike(failed, error) if each.rank is not None]
    ranks = {rank for each in alike for rank in each.ranks}
    size = max([*(each.world_size or 0 for each in job.ranks.values()), max(job.ranks, default=0) + 1])
    if len(ranks) >= max(size, 2):
        evidence = ["it is the same on every rank, so no rank or node is to blame"]
        found = exception_finding(job, [first], error, evidence=evidence, who=f"all {len(ranks):,} ranks")
        found.ranks, found.processes = [], []
        return found
    victims = [each for each, _ in context.ending.victims if each.rank is not None or not job.evidence.lists_processes]
    echoed = job.ranks and (victims or context.ending.timed_out)
    culprits = alike if first.rank is not None and not job.evidence.lists_processes else [first]
    same = len(_raised_alike(failed, error))
    why = (
        f"{process_name(job, first)} was the first to fail" if _has_peers(context, [first]) else "it ended the program"
    )
    evidence = [f"{same} processes raised the same" if same > len(culprits) else why]
    evidence += ["what the other ranks report follows from it"] if echoed else []
    if not first.joined and (waiters := [each for each in job.ranks.values() if _was_joining(each)]):
        name, where = process_name(job, first), at(waiters[0].last_stack)
        evidence.append(f"{name} had not joined the process group, for which {ranks_name(waiters)} waited{where}")
        # Any other exception may itself be what kept the rank from joining.
        if c10d.DISTRIBUTED.on(error.stack[:1]) and not c10d.JOINING.on(error.stack):
            return exception_finding(job, culprits, error, "", evidence, c10d.JOIN_FIX.format(name))
    return exception_finding(job, culprits, error, "", evidence)


def _was_joining(process: Process) -> bool:
    return bool(process.exit and c10d.JOINING.on(process.exit.stack))


def _has_peers(context: RuleContext, gone: list[Process]) -> bool:
    """Return whether the job is seen to have other ranks than these."""
    size = max((each.world_size or 0 for each in context.job.ranks.values()), default=0)
    others = max(size, len(context.job.ranks)) > sum(len(each.ranks) or 1 for each in gone)
    return others or bool(context.waiting or context.ending.victims)


def rank_gone(context: RuleContext) -> Iterator[Candidate]:
    """Find a rank that has ended without failing, or is trying to, while the others still need it."""
    job = context.job
    finished = [p for p in context.essential if p.rank is not None and p.is_done]
    left = [each for rank, each in job.ranks.items() if rank in context.awaited and each.outlives_its_groups]
    gone = context.exited or (finished if context.lost_a_peer else left)
    others = [root.process for root in context.waiting] or [process for process, _ in context.lost_a_peer]
    exiting = [
        path for path, error in held_back(context) if not error and path.actors[0].process.rank in context.awaited
    ]
    if gone and not _failed(context):
        first = min(gone, key=lambda process: when(process.exit or Exit()))
        short = uneven.by_loaders(job, [first, *others]) if first.is_done else None
        found = short or _ended(context, first, gone)
        found.locations += [each for each in _noticed_at(context) if each not in found.locations]
        yield Candidate(Tier.FAILURE, found, explains=accounts_for(job, first))
    elif exiting:  # That they cannot exit is why the job hangs, but not what went wrong.
        early, blocked = [path.actors[0].process for path in exiting], exit_finding(exiting[0], None)
        summary = f"{ranks_name(early)} reached the end of the program, while the other ranks still needed it"
        found = blame(
            job, "rank-exited", summary, early, blocked.locations[:1], [blocked.summary], uneven.STOP_TOGETHER_FIX
        )
        yield Candidate(Tier.FAILURE, uneven.by_loaders(job, [*early, *others]) or found)


def _noticed_at(context: RuleContext) -> list[Location]:
    return [
        each
        for _, error in context.ending.victims[:1]
        for each in place(context.job, error.stack, "a peer noticed here")
    ]


def _failed(context: RuleContext) -> list[Process]:
    """Return the processes whose own exception or signal brought the job down, with the one to blame first."""
    job = context.job
    any_known = any(uncaught(p) or (p.exit and (p.exit.code or 0) < 0 and has_died(p.exit)) for p in context.essential)
    failures = [(key, p) for p in context.essential if (key := _failed_at(job, p, any_known)) is not None]
    # A side process that failed long ago was survived; the one that the job ended with was not.
    last_counts = not job.ranks and job.evidence.lists_processes
    return [process for _, process in sorted(failures, key=lambda pair: pair[0], reverse=last_counts)]


def _failed_at(job: JobIndex, process: Process, any_known: bool) -> tuple[float, int] | None:
    if error := uncaught(process):
        return None if is_secondary(error) and not _dead_sender(job, process, error) else when(error)
    ending = process.exit
    if not ending or not has_died(ending):
        return None
    if process.rank is not None:
        return when(ending) if ending.code is not None or not any_known else None
    top = not any(each.probe != "absent" or each.progress for each in job.ancestors(process))
    return when(ending) if top and ending.code is not None and ending.code < 0 else None


def _ended(context: RuleContext, first: Process, gone: list[Process]) -> Finding:
    job, code = context.job, first.exit and first.exit.code
    alike = [first, *(each for each in gone if each is not first and each.exit and each.exit.code == code)]
    then = f" after {first.progress.steps} steps" if first.progress and first.progress.steps else ""
    if first.rank is not None and _has_peers(context, alike):
        then += f", while the other ranks still needed {'it' if len(alike) == 1 else 'them'}"
    if first.is_done:
        return death_finding(job, alike, then, fix=uneven.STOP_TOGETHER_FIX)
    return death_finding(job, alike, then)


def _dead_worker(job: JobIndex, process: Process, error: Error) -> Process | None:
    """Return the worker process that an exception says has died, or None."""
    message = message_of(error, Meaning.WORKER_GONE)
    if not message or not (match := re.search(message.pattern, error.text)):
        return _dead_sender(job, process, error)
    pid = int(match[1]) if match.groups() else 0  # which no process has, not even in a log
    dead = (each for each in job.children(process) if each.exit and each.exit.code and not each.exit.asked)
    worker = job.processes.get((process.node, pid)) or next(dead, None) or Process(pid, process.node, process.pid)
    # In a log, a worker's own traceback does not give its pid.
    unnamed = (each.errors for each in job.children(process) if each.pid < 0 and uncaught(each))
    return _named(replace(worker, errors=worker.errors or next(unnamed, ())), message.text)


def _named(worker: Process, name: str) -> Process:
    """Return a dead worker with the kernel's name for its kind, so that a report calls it what it was."""
    return replace(worker, threads=(Thread(worker.pid, name),))


def _dead_sender(job: JobIndex, process: Process, error: Error) -> Process | None:
    """Return the loader worker whose death broke the connection over which it was sending a batch, or None."""
    lost = torch_data.lost_its_worker(error)
    if not (lost or cpython.CONNECTION.on(error.stack[:1])):
        return None
    dead = (each for each in job.children(process) if each.exit and each.exit.code and has_died(each.exit))
    unseen = _named(Process(0, process.node, process.pid), torch_data.WORKER_NAME) if lost else None
    return next(filter(torch_data.is_loader_worker, dead), unseen)


def _aborted_by_gloo(job: JobIndex, process: Process, stack: Stack) -> Finding:
    """Return the finding for a rank that Gloo aborted over tensor sizes: the tensors differ, or the calls do."""
    name, locations = process_name(job, process), place(job, stack, depth=2)
    summary = f"{name} was aborted by a native thread during a collective{at(stack)}"
    fix = c10d.SAME_SIZES_FIX
    for peer in job.ranks.values():
        theirs = error.stack if (error := uncaught(peer)) else job.main(peer).thread.stack
        if called(theirs) is not None and _origin(theirs) != _origin(stack):
            summary = f"{name} was aborted in {_call(stack)}, which was paired with {_call(theirs)}"
            summary += f" on {process_name(job, peer)}"
            fixes = filter(None, map(libraries.fix_if_alone, (stack, theirs)))
            fix = next(fixes, "make every rank issue the same collectives in the same order: one was skipped or added.")
            locations += place(job, theirs, f"{process_name(job, peer)} was here")
            break
    return blame(job, "collective-mismatch", summary, [process], locations, [gloo.WHY_IT_ABORTS], fix)


def _origin(stack: Stack) -> object:
    return users(stack)[:1], libraries.call_on(stack)


def _call(stack: Stack) -> str:
    call = libraries.call_on(stack)
    return (called(stack) or "a collective") + (f" (from {call.name})" if call else "") + at(stack)
