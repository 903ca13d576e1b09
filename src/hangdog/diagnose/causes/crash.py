"""A job that has died: the first failure, rather than the peers and launchers that noticed it."""

import re
import signal

from ... import libraries
from ...libraries import users
from ...libraries.torch_data import is_loader_worker
from ...model.base import Stack
from ...model.causes import Cause
from ...model.processes import Error, Process
from ...model.report import Action, Finding
from ..job import JobIndex
from ..names import at, ending_text, error_text, place, process_name
from ..proof.waits.collectives import called
from . import departure
from .base import blame, exhausted
from .deaths import why_it_died

_LAUNCHERS = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "SignalException",
    "KeyboardInterrupt",
)
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exit|ncclRemoteError|Failed to recv"
    r"|Connection was likely closed|Socket closed|Read error|Application timeout caused pair closure"
)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|[Ww]ait timeout after|Socket Timeout|failed to pass monitoredBarrier")
_WORKER_GONE = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)|BrokenProcessPool")
_ASKED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGPIPE)


def uncaught(process: Process) -> Error | None:
    return next((error for error in reversed(process.errors) if error.kind == "uncaught"), None)


def is_echo(error: Error) -> bool:
    """An exception that only says that some other process failed or fell silent."""
    return error.type.rpartition(".")[2] in _LAUNCHERS or bool(
        _PEER_GONE.search(error.message) or _TIMED_OUT.search(error.message)
    )


def lost_its_peer(error: Error) -> bool:
    return bool(_PEER_GONE.search(error.message))


def finding(job: JobIndex) -> Finding | None:
    """None where the job just returned a status of its own choosing."""
    working = [p for p in job.now.processes if p.rank is not None] or list(job.now.processes)
    if job.evidence.origin == "logs":  # where a traceback need not say which rank it is from
        working = [process for process in job.now.processes if not process.multiprocessing]
    failures = [(when, process) for process in working if (when := _failed_at(job, process)) is not None]
    noticed = [(process, error) for process in working if (error := uncaught(process)) and is_echo(error)]
    echoes = [each for _, error in noticed[:1] for each in place(job, error.stack, "a peer noticed here")]
    if failures:
        # A side process that failed long ago was survived; the one that the job ended with was not.
        first = min(failures, key=lambda pair: pair[0] if job.ranks or job.evidence.origin == "logs" else -pair[0])[1]
        found = _first_failure(job, first, [process for process, _ in noticed])
        found.locations += [each for each in echoes if not found.locations]
        return found
    lost = [process for process, error in noticed if lost_its_peer(error)]
    early = [p for p in working if p.rank is not None and p.exit and p.exit.code == 0]
    if lost and early:
        found = departure.explain(job, min(early, key=lambda p: p.exit.time if p.exit else 0), early, lost)
        found.locations += [each for each in echoes if each not in found.locations]
        return found
    for process, error in noticed:
        if error.type.rpartition(".")[2] not in _LAUNCHERS:
            summary = f"{process_name(job, process)} gave up waiting for another process{at(error.stack)}"
            fix = (
                "it is a victim, and nothing shows where the others were: collect the stacks of all ranks while it "
                "hangs."
            )
            return blame(job, "unknown", summary, [], echoes, [f"it raised {error_text(error)}"], fix)
    return None


def healed(job: JobIndex) -> tuple[Finding, Action] | None:
    """The death of a loader worker that the job has already replaced."""
    remedies = [(remedy, process) for process in job.now.processes for remedy in process.remedies]
    if not remedies:
        return None
    remedy, process = max(remedies, key=lambda pair: pair[0].time)
    worker = next((each for each in job.children(process) if each.pid in remedy.dead), process)
    ending, death = worker.exit, why_it_died(job, worker)
    summary = f"{process_name(job, worker)} {ending_text(ending) if ending else 'lost a worker or a batch'}"
    locations = (place(job, ending.stack, "it was here") if ending else []) + place(job, remedy.stack)
    fix = death.fix or "find what ends the workers; `num_workers=0` shows a crash in the dataset directly."
    cause: Cause = "resource-exhausted" if death.resource else "worker-died"
    found = blame(job, cause, summary, [worker], locations, [summary, *death.evidence], fix)
    return found, Action(remedy.kind, remedy.done, remedy.text)


def _failed_at(job: JobIndex, process: Process) -> float | None:
    if error := uncaught(process):
        return None if is_echo(error) else error.time
    ending = process.exit
    if not ending or ending.asked or ending.code in (0, *_ASKED):
        return None
    if process.rank is not None:
        return ending.time if ending.code is not None or not any(uncaught(p) for p in job.ranks.values()) else None
    top = not any(each.probe != "absent" or each.progress for each in job.ancestors(process))
    return ending.time if top and ending.code is not None and ending.code < 0 else None


def _first_failure(job: JobIndex, process: Process, peers: list[Process]) -> Finding:
    error, name = uncaught(process), process_name(job, process)
    if error and (worker := _dead_worker(job, process, error)):
        return _worker_crash(job, process, error, worker)
    if error:
        resource = exhausted(error)
        fix = (
            resource[1]
            if resource
            else "mend the exception" + ("; what the other ranks report follows from it." if job.ranks else ".")
        )
        summary = f"{name} raised {error_text(error)}{at(error.stack)}"
        locations = place(job, error.stack, "raised here", depth=3)
        return blame(
            job,
            "resource-exhausted" if resource else "rank-exception",
            summary,
            [process],
            locations,
            [f"{name} was the first to fail"],
            fix,
        )
    assert process.exit
    ending = process.exit
    if ending.code == -signal.SIGABRT and ending.native and called(ending.stack) is not None:
        return _aborted_by_gloo(job, process, ending.stack)
    found = departure.explain(job, process, [process], peers)
    if process.rank is None:
        found.summary = f"{name[0].upper()}{name[1:]} {ending_text(ending)}."
    return found


def _aborted_by_gloo(job: JobIndex, process: Process, stack: Stack) -> Finding:
    """The sizes differ either because the tensors do, or because two calls were paired that do not belong together."""
    name, locations = process_name(job, process), place(job, stack, depth=2)
    summary = f"{name} was aborted by a native thread during a collective{at(stack)}"
    evidence = [
        "Gloo aborts like this, printing `op.preamble.length <= op.nbytes`, when ranks pass tensors of different sizes"
    ]
    fix = "pass tensors of the same shape and type on every rank: pad them, or use `all_gather_object`."
    for peer in job.ranks.values():
        theirs = error.stack if (error := uncaught(peer)) else job.main(peer).thread.stack
        if called(theirs) is not None and _origin(theirs) != _origin(stack):
            summary = f"{name} was aborted in {_call(stack)}, which was paired with {_call(theirs)}"
            summary += f" on {process_name(job, peer)}"
            fixes = (call.fix for each in (stack, theirs) if (call := libraries.call_on(each)) and call.fix)
            fix = next(fixes, "make every rank issue the same collectives in the same order: one was skipped or added.")
            locations += place(job, theirs, f"{process_name(job, peer)} was here")
            break
    return blame(job, "collective-mismatch", summary, [process], locations, evidence, fix)


def _origin(stack: Stack) -> object:
    return users(stack)[:1], libraries.call_on(stack)


def _call(stack: Stack) -> str:
    call = libraries.call_on(stack)
    return (called(stack) or "a collective") + (f" (from {call.name})" if call else "") + at(stack)


def _dead_worker(job: JobIndex, process: Process, error: Error) -> Process | None:
    match = _WORKER_GONE.search(f"{error.type}: {error.message}")
    if not match:
        return None
    dead = [each for each in job.children(process) if each.exit and each.exit.code and not each.exit.asked]
    named = job.processes.get((process.node, int(match[1]))) if match[1] else None
    return named or next(iter(dead), None) or Process(int(match[1] or -1), process.node, process.pid)


def _worker_crash(job: JobIndex, process: Process, error: Error, worker: Process) -> Finding:
    death = why_it_died(job, worker)
    resource = (death.resource, death.fix) if death.resource else exhausted(error)
    name = process_name(job, worker).replace(
        "process", "loader worker" if "DataLoader" in error.message and not is_loader_worker(worker) else "process"
    )
    summary = f"{name} {ending_text(worker.exit) if worker.exit else 'died'}"
    if resource:
        summary += f" when {resource[0]} ran out"
    evidence = [f"{process_name(job, process)} then raised {error_text(error)}", *death.evidence]
    fix = (
        (resource and resource[1])
        or death.fix
        or "find what ended the worker; `num_workers=0` shows a crash in the dataset directly."
    )
    locations = (place(job, worker.exit.stack, "it was here") if worker.exit else []) + place(job, error.stack)
    found = blame(job, "resource-exhausted" if resource else "worker-died", summary, [worker], locations, evidence, fix)
    found.quotes += error.quotes
    return found
