"""Works out how a job ended, and restores its evidence to the moment of the hang, so that a log reads as a live job.

A log holds things that the job got over, and things that only followed from the hang: time-outs, aborts and
the launcher's signals. The first are dropped. Of the second, each victim is put back where it was waiting.
"""

import dataclasses
import signal
from dataclasses import dataclass

from msgspec.structs import replace

from ...libraries import c10d, cpython, message_of, nvidia, torch_core, torch_data
from ...libraries.base import Meaning
from ...libraries.torch_data import lost_its_worker
from ...model.base import Stack
from ...model.collectives import Operation
from ...model.events import AnyEvent, Cancelled, Complaint, OomKill, TaskExit
from ...model.evidence import Evidence, Snapshot
from ...model.processes import Error, Exit, Process, Remedy
from ...model.ranks import NUMBERED
from ...model.report import EndedBy
from ...model.threads import Thread
from ..proof.waits.members import called
from .errors import root_if_it_says_more, unwrapped, with_final_exception_fatal
from .order import NEVER, LogOrder

NOT_YET = float("inf")
SHORT_SILENCE_S = 120
FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
UNPROVOKED = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL)
NODE_FAILURE = "node failure"
RESTARTED = "The job failed and was started again within this log, and this is about its last attempt."
# The scheduler's reasons come first: it sends the signals too.
_ENDED_BY: dict[str, EndedBy] = {
    "time limit": "time-limit",
    "preemption": "preempted",
    "job requeue": "cancelled",
    "": "cancelled",
    "SIGINT": "interrupted",
    "SIGHUP": "interrupted",
}


@dataclass(frozen=True)
class Ending:
    """A summary of how the job ended, if it has: whether it failed, timed out, was cancelled or finished."""

    victims: list[tuple[Process, Error]]  # with the exception that ended each one's wait
    failed: bool = False  # a process of it has ended badly, and not because the job was ended from outside
    timed_out: bool = False  # some wait lasted until its time-out
    first_timeout: float = NOT_YET  # when a collective first did
    task_failure: TaskExit | None = None  # a launcher's first word of such an end, where no wait had run out before
    hung_up: bool = False  # it was ended by SIGHUP while it ran, as when its terminal closes
    cancellation: Cancelled | None = None  # the line that says best why the job was ended from outside
    ended_by: EndedBy | None = None
    was_moving: bool = False  # its last step came shortly before that
    finished: bool = False  # by its own word
    healed: tuple[Process, Remedy] | None = None  # it has just mended a fault by itself
    remains: tuple[Process, ...] | None = None  # what was left of a watched job once a time-out had aborted it


def is_secondary(error: Error) -> bool:
    """Return whether an exception only says that some other process failed or fell silent."""
    relayed = message_of(error, Meaning.RELAYED, Meaning.PEER_GONE, Meaning.TIMED_OUT)
    return relayed is not None and not (error.kind == "uncaught" and lost_its_worker(error))


def rewind(evidence: Evidence) -> tuple[Evidence, Ending]:
    """Return the evidence without the errors that preceded or only followed a hang, and how the job ended.

    The evidence of a job that is still running is unchanged.
    """
    now = evidence.snapshots[-1] if evidence.snapshots else Snapshot()
    if (
        evidence.timed_out
        and len(evidence.snapshots) > 1
        and any(not each.exit for each in evidence.snapshots[0].processes)
    ):
        ending = Ending([], failed=evidence.exit_status is not None, timed_out=True, remains=now.processes)
        return _before_the_abort(evidence, now), ending
    if evidence.has_clock:
        if evidence.exit_status:
            now = replace(now, processes=tuple(map(_with_its_last_error_fatal, now.processes)))
            evidence = replace(evidence, snapshots=(*evidence.snapshots[:-1], now))
        return evidence, _ending_seen(evidence, now)
    return _rewind_log(evidence, now)


def _rewind_log(evidence: Evidence, now: Snapshot) -> tuple[Evidence, Ending]:
    order = LogOrder(evidence, now)
    events = tuple(event for event in evidence.events if not order.recovered_from(event))
    cancelled = min((event.order for event in events if isinstance(event, Cancelled)), default=NOT_YET)
    processes = [replace(each, errors=tuple(map(root_if_it_says_more, each.errors))) for each in now.processes]
    processes = [order.without_outdated(process) for process in processes]
    if order.finished == NEVER:
        processes = with_final_exception_fatal(processes, events, order.last_step)
    ending = _ending_told(processes, events, cancelled, finished=order.finished > NEVER)
    ending, overdue = _with_its_pace(ending, evidence)
    if ending.cancellation and ending.cancellation.reason == "SIGHUP" and not (overdue or ending.finished):
        ending = dataclasses.replace(ending, failed=True, hung_up=True)
    lost_peer = min((error.order for _, error in ending.victims), default=NOT_YET)
    processes = [_back_in_its_wait(process, ending.first_timeout, cancelled, lost_peer) for process in processes]
    last = _as_a_look(now, processes)
    last.gaps += (RESTARTED,) if order.restarted else ()
    snapshots = (*(each for each in evidence.snapshots[:-1] if each.order >= order.last_step), last)
    return replace(evidence, snapshots=snapshots, events=events, overdue=overdue), ending


def _as_a_look(now: Snapshot, processes: list[Process]) -> Snapshot:
    _share_what_is_known([op for process in processes for op in _pending(process)], processes)
    numbered = _number(processes)
    _adopt_workers(processes)
    last = replace(now, processes=tuple(processes), gaps=(*now.gaps, NUMBERED) if numbered else now.gaps)
    if any(process.pid < 0 for process in numbered):
        last.gap_kinds |= {"ranks-invented"}
    return last


def _before_the_abort(evidence: Evidence, after: Snapshot) -> Evidence:
    """Return the evidence of the last snapshot before a time-out, with any GPU fault that showed only later."""
    before, failed = evidence.snapshots[0], {gpu.uuid: gpu for gpu in after.gpus if gpu.fault}
    before = replace(before, gpus=tuple(failed.get(gpu.uuid, gpu) for gpu in before.gpus))
    return replace(evidence, snapshots=(before,), exit_status=None, overdue=True)


def _with_its_last_error_fatal(process: Process) -> Process:
    """Return a rank as having raised the lost connection that it had only logged when its launcher ended it."""
    for last in process.errors[-1:]:
        if last.kind == "logged" and process.exit and process.exit.asked and message_of(last, Meaning.PEER_GONE):
            return replace(process, errors=(*process.errors[:-1], replace(last, kind="uncaught")))
    return process


def _ending_seen(evidence: Evidence, now: Snapshot) -> Ending:
    raised = ((each, error) for each in now.processes if evidence.exit_status for error in each.errors)
    remedies = ((each, remedy) for each in now.processes if evidence.healed for remedy in each.remedies)
    return Ending(
        victims=[(each, error) for each, error in raised if error.kind == "uncaught" and is_secondary(error)],
        failed=bool(evidence.exit_status),
        healed=max(remedies, key=lambda pair: pair[1].time, default=None),
    )


def _victims(processes: list[Process], cancelled: float) -> list[tuple[Process, Error]]:
    return [(each, e) for each in processes for e in each.errors if e.order < cancelled and _is_giving_up(e)]


def _ending_told(processes: list[Process], events: tuple[AnyEvent, ...], cancelled: float, finished: bool) -> Ending:
    """Return how a job ended according to its log. Errors after line `cancelled` only follow from the cancellation."""
    victims = _victims(processes, cancelled)
    first_timeout = min((op.order for each in processes for op in _pending(each) if op.timed_out), default=NOT_YET)
    timed_out = first_timeout < NOT_YET or any(c10d.TIMEOUT_WORDS.search(error.message) for _, error in victims)
    failures = [event for event in events if _tells_of_failure(event, cancelled)]
    failed = bool(failures) or any(_has_failed(each, cancelled) for each in processes if not each.multiprocessing)
    gave_up = min([first_timeout, *(error.order for _, error in victims)])
    tasks = [each for each in failures if isinstance(each, TaskExit)]
    # The order of lines in different files is loose, but no time-out ends a process with one of these signals.
    first = [each for each in tasks if gave_up == NOT_YET or (each.order < gave_up and each.code in UNPROVOKED)]
    ending = Ending(victims, failed, timed_out, first_timeout, next(iter(first), None), finished=finished)
    interrupted = any(thread.signalled for each in processes for thread in each.threads)
    return _with_who_ended_it(ending, [each for each in events if isinstance(each, Cancelled)], interrupted)


def _tells_of_failure(event: AnyEvent, cancelled: float) -> bool:
    match event:
        case OomKill() | TaskExit(out_of_memory=True):
            return True
        case Cancelled():
            return event.reason in (NODE_FAILURE, "task failure")
        case TaskExit():
            return event.order < cancelled and event.code not in FROM_OUTSIDE
        case Complaint():
            return event.order < cancelled and (event.grave or (event.at_the_end and cancelled == NOT_YET))
    return False


def _has_failed(process: Process, cancelled: float) -> bool:
    fatal = (error for error in process.errors if error.kind == "uncaught" and not _only_tells_of_a_signal(error))
    return any(error.order < cancelled for error in fatal) or _own_exit(process, cancelled) is not None


def _only_tells_of_a_signal(error: Error) -> bool:
    """Return whether an exception only says that a DataLoader worker was killed by SIGTERM, as a scheduler sends."""
    return bool(message_of(error, Meaning.WORKER_GONE)) and "by signal: Terminated" in error.message


def _with_who_ended_it(ending: Ending, cancellations: list[Cancelled], interrupted: bool) -> Ending:
    """Return `ending` with its reason set, such as a time limit or Ctrl-C. A cancel after a failure is ignored."""
    by_reason = {each.reason: each for each in reversed(cancellations)}
    best = next((by_reason[reason] for reason in (*_ENDED_BY, *by_reason) if reason in by_reason), None)
    ended_by = _ENDED_BY.get(best.reason, "cancelled") if best else "interrupted" if interrupted else None
    if ended_by == "cancelled" and (ending.failed or ending.timed_out):
        return ending
    if ended_by is None and ending.finished and not (ending.failed or ending.timed_out):
        ended_by = "finished"
    return dataclasses.replace(ending, cancellation=best, ended_by=ended_by)


def _with_its_pace(ending: Ending, evidence: Evidence) -> tuple[Ending, bool]:
    """Return `ending`, marked if the job still took steps when it was cancelled, and whether the job had stalled."""
    cancel = ending.cancellation
    if not cancel or ending.timed_out:
        return ending, evidence.overdue or ending.timed_out
    if evidence.quiet_s is None:
        return ending, cancel.long_silent
    if not evidence.overdue:
        return dataclasses.replace(ending, was_moving=not ending.failed), False
    # One that still prints may be evaluating, or doing anything else that has no steps.
    return ending, cancel.silent_s is None or cancel.silent_s >= SHORT_SILENCE_S


def _pending(process: Process) -> list[Operation]:
    return [operation for membership in process.memberships for operation in membership.pending]


def _is_giving_up(error: Error) -> bool:
    return error.kind in ("uncaught", "logged") and (is_secondary(error) or bool(message_of(error, Meaning.GAVE_UP)))


def _back_in_its_wait(process: Process, first_timeout: float, cancelled: float, lost_peer: float) -> Process:
    gave_up = next((error for error in process.errors if _is_giving_up(error) and error.order < cancelled), None)
    errors = unwrapped(_own_errors(process, bool(gave_up), first_timeout, cancelled))
    ending = None if gave_up else _own_exit(process, min(first_timeout, cancelled))
    if ending and process.rank is None and ending.code == -signal.SIGABRT and ending.order > lost_peer:
        ending = None  # NCCL's victims abort, and nothing says that this is not one of them
    threads = tuple(map(_spinning_is_waiting, process.threads))
    raised = next((error for error in errors if error.kind == "uncaught"), None)
    if raised and process.multiprocessing:
        ending = ending or Exit(1, order=raised.order)
    if gave_up and not threads and not _pending(process):
        threads = (Thread(process.pid, stack=gave_up.stack, quotes=gave_up.quotes),)
    return replace(process, errors=errors, exit=ending, threads=threads)


def _own_errors(process: Process, gave_up: bool, first_timeout: float, cancelled: float) -> tuple[Error, ...]:
    """Return a process's logged exceptions without those that a collective's time-out or a cancellation caused.

    A rank that the others timed out on may print its fatal exception only later, once its clean-up has ended. That
    counts, unless it only tells of workers that the launcher's signal reached first.
    """
    waited = gave_up or _pending(process)

    def is_own(error: Error) -> bool:
        if _is_giving_up(error) or (gave_up and error.kind == "handling") or error.order >= cancelled:
            return False
        if cancelled < NOT_YET and _only_tells_of_a_signal(error):
            return False
        fatal = error.kind == "uncaught" and not (message_of(error, Meaning.WORKER_GONE) or lost_its_worker(error))
        return error.order < first_timeout or (fatal and not waited)

    return tuple(filter(is_own, process.errors))


def _own_exit(process: Process, aftermath: float) -> Exit | None:
    ending = process.exit
    return None if not ending or ending.asked or ending.order > aftermath or ending.code in FROM_OUTSIDE else ending


def _spinning_is_waiting(thread: Thread) -> Thread:
    """Return the thread marked as waiting if it is in NCCL, whose spinning py-spy shows as work or sleep."""
    stack = thread.stack
    if c10d.OBJECT_COPIES.on(stack[:1]):
        stack = stack[1:]
    in_wrapper = c10d.DDP.on(stack[:1]) and called(stack)
    if c10d.C10D.on(stack[:1]) or in_wrapper or (waits_in_cuda(thread) and called(stack) is not None):
        return replace(thread, stack=stack, state="", syscall=None)
    return thread


def waits_in_cuda(thread: Thread) -> bool:
    in_driver = thread.syscall and (thread.syscall.library or "").startswith(nvidia.DRIVER_FILES)
    return bool(in_driver or torch_core.SYNCHRONIZE.on(thread.stack[:1]))


def _share_what_is_known(operations: list[Operation], processes: list[Process]) -> None:
    """Fill in the names, sizes and stacks that one rank's log line omits from other ranks' lines for that call."""
    groups = {id(op): each.group for process in processes for each in process.memberships for op in each.pending}
    named = {(groups[id(op)], op.seq): op for op in reversed(operations) if op.name}
    for op in operations:
        if not op.name:
            like = named.get((groups[id(op)], op.seq), Operation(0, "collective"))
            op.name, op.sizes = like.name, like.sizes
    stacks: dict[object, Stack] = {
        (groups[id(op)], op.seq, op.name, op.sizes): op.stack for op in operations if op.stack
    }
    for op in operations:
        op.stack = op.stack or stacks.get((groups[id(op)], op.seq, op.name, op.sizes), ())


def _nameless_ranks(processes: list[Process]) -> list[Process]:
    """Return the processes in stack dumps that have no rank number but have joined a group, and their siblings."""
    dumped = [process for process in processes if process.rank is None and process.threads]
    if not (joined := [process for process in dumped if process.joined]):
        return []
    parents, launchers = {each.parent for each in joined} - {None}, {each.parent for each in processes}
    others = (each for each in dumped if not (each.joined or each.multiprocessing or each.pid in launchers))
    return joined + [each for each in others if each.parent in parents or each.name == joined[0].name]


def _number(processes: list[Process]) -> list[Process]:
    """Give rank numbers, in pid order as launchers do, to stack-dumped processes that lack one, and return those."""
    nameless = _nameless_ranks(processes)
    ranked = [process for process in processes if process.rank is not None]
    if len(nameless) < 2 or any(p.threads or p.memberships or p.errors or p.exit for p in ranked):
        return []
    processes[:] = [process for process in processes if process.rank is None]
    for rank, process in enumerate(sorted(nameless, key=lambda each: abs(each.pid))):
        process.rank = rank
    return nameless


def _adopt_workers(processes: list[Process]) -> None:
    """Set the parent of each logged worker process that lacks one, if only one process could be waiting for it."""
    shown = [process for process in processes if process.main and not process.multiprocessing]
    fetching = [process for process in shown if process.main and torch_data.DATALOADER.on(process.main.stack)]
    if len(parents := fetching or shown) == 1:
        seen = {process.pid for process in processes if process.threads or process.rank is not None}
        for process in processes:
            if process.multiprocessing and process.parent not in seen:
                process.parent, process.node = parents[0].pid, parents[0].node
    for process in processes:  # One that cannot exit is in trouble itself, whoever waits for it.
        if process.multiprocessing and process.main and cpython.JOINS_THREADS_AT_EXIT.on(process.main.stack):
            process.parent = None
