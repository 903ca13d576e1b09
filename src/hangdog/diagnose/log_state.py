"""How the job ended, and its evidence turned back to the moment of the hang, so that a log reads like a live look.

A log holds things that the job got over, and things that only followed from the hang: time-outs, aborts and
the launcher's signals. The first are dropped. Of the second, each victim is put back where it was waiting.
In a log, `time` is the order of lines.
"""

import signal
from dataclasses import dataclass

from msgspec.structs import replace

from ..libraries import c10d, message_of, nvidia, torch_core, torch_data
from ..libraries.base import Meaning
from ..model.base import Stack
from ..model.collectives import Operation
from ..model.events import (
    AnyEvent,
    Cancelled,
    KernelStall,
    Milestone,
    NcclCall,
    NcclInit,
    NcclTrouble,
    OomKill,
    Prompt,
    Step,
    StoreTimeout,
    TaskExit,
)
from ..model.evidence import Evidence, Snapshot
from ..model.processes import Error, Exit, Process, Remedy
from ..model.ranks import NUMBERED
from ..model.threads import Thread
from .proof.waits.members import called

NEVER = float("-inf")
RECENT_STEPS = 3  # an error that this many step lines follow did not stop the job
STALE_S = 24 * 3600  # what the kernel logged this long before its last line is of another job
FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


@dataclass(frozen=True)
class Ending:
    """What is known of the job's end, if it has had one."""

    victims: list[tuple[Process, Error]]  # with the exception that ended each one's wait
    failed: bool = False  # a process of it has ended badly
    timed_out: bool = False  # some wait lasted until its time-out
    first_timeout: float = float("inf")  # when a collective first did
    cancelled: bool = False  # from outside
    finished: bool = False  # by its own word
    healed: tuple[Process, Remedy] | None = None  # it has just mended a fault by itself
    remains: tuple[Process, ...] | None = None  # what was left of a watched job once a time-out had aborted it


def is_echo(error: Error) -> bool:
    """Whether an exception only says that some other process failed or fell silent."""
    return message_of(error, Meaning.RELAYED, Meaning.PEER_GONE, Meaning.TIMED_OUT) is not None


def rewind(evidence: Evidence) -> tuple[Evidence, Ending]:
    """The evidence as it stood when the job stopped. A look at a job as it is now needs no turning back."""
    now = evidence.snapshots[-1] if evidence.snapshots else Snapshot()
    if (
        evidence.timed_out
        and len(evidence.snapshots) > 1
        and any(not each.exit for each in evidence.snapshots[0].processes)
    ):
        ending = Ending([], failed=evidence.exit_status is not None, timed_out=True, remains=now.processes)
        return _before_the_abort(evidence, now), ending
    if evidence.has_clock:
        return evidence, _ending_seen(evidence, now)
    order = _Order(evidence, now)
    events = tuple(event for event in evidence.events if not order.got_over(event))
    processes = [_without_old_news(process, order) for process in now.processes]
    ending = _ending_told(processes, events, finished=order.finished > NEVER)
    cancelled = min((event.time for event in events if isinstance(event, Cancelled)), default=float("inf"))
    processes = [_back_in_its_wait(process, ending.first_timeout, cancelled) for process in processes]
    _share_what_is_known([op for process in processes for op in _pending(process)], processes)
    numbered = _number(processes)
    _adopt_workers(processes)
    last = replace(now, processes=tuple(processes), gaps=(*now.gaps, NUMBERED) if numbered else now.gaps)
    if any(process.pid < 0 for process in numbered):
        last.gap_kinds |= {"ranks-invented"}
    snapshots = (*(each for each in evidence.snapshots[:-1] if each.time >= order.last_step), last)
    return replace(evidence, snapshots=snapshots, events=events, overdue=evidence.overdue or ending.timed_out), ending


def _before_the_abort(evidence: Evidence, after: Snapshot) -> Evidence:
    """The last look before a time-out, since the rank that timed out is a victim. A GPU's fault may show only later."""
    before, failed = evidence.snapshots[0], {gpu.uuid: gpu for gpu in after.gpus if gpu.fault}
    before = replace(before, gpus=tuple(failed.get(gpu.uuid, gpu) for gpu in before.gpus))
    return replace(evidence, snapshots=(before,), exit_status=None, overdue=True)


def _ending_seen(evidence: Evidence, now: Snapshot) -> Ending:
    raised = ((each, error) for each in now.processes if evidence.exit_status for error in each.errors)
    remedies = ((each, remedy) for each in now.processes if evidence.healed for remedy in each.remedies)
    return Ending(
        victims=[(each, error) for each, error in raised if error.kind == "uncaught" and is_echo(error)],
        failed=bool(evidence.exit_status),
        healed=max(remedies, key=lambda pair: pair[1].time, default=None),
    )


def _ending_told(processes: list[Process], events: tuple[AnyEvent, ...], finished: bool) -> Ending:
    victims = [(process, error) for process in processes for error in process.errors if _is_giving_up(error)]
    timeouts = [op.time for process in processes for op in _pending(process) if op.timed_out]
    ended = any(p.exit or any(e.kind == "uncaught" for e in p.errors) for p in processes if not p.multiprocessing)
    return Ending(
        victims,
        failed=ended or any(isinstance(event, TaskExit | OomKill) for event in events),
        timed_out=bool(timeouts) or any(c10d.TIMEOUT_WORDS.search(error.message) for _, error in victims),
        first_timeout=min(timeouts, default=float("inf")),
        cancelled=any(isinstance(event, Cancelled) for event in events),
        finished=finished,
    )


class _Order:
    """Up to which line the job is known to have gone on."""

    def __init__(self, evidence: Evidence, now: Snapshot) -> None:
        steps = [event for event in evidence.events if isinstance(event, Step)]
        times = list({(step.unit, step.count): step.time for step in reversed(steps)}.values())[::-1]
        self.stale_s = STALE_S + (evidence.quiet_s or 0)
        self.last_step = max((step.time for step in steps), default=NEVER)
        self.recent = min(times[-RECENT_STEPS:]) if len(times) >= RECENT_STEPS else NEVER
        self.finished = max((time for time in _said_done(evidence, steps) if time >= self.last_step), default=NEVER)
        self.connected = max(
            (each.time for each in evidence.events if isinstance(each, NcclInit) and each.state == "complete"),
            default=NEVER,
        )
        # Steps after a traceback may just be a buffer that was flushed at exit. After the launcher's word, they are
        # a restart.
        exits = [p.exit.time for p in now.processes if p.exit and not p.multiprocessing]
        self.restart = max((time for time in exits if time < min(times[-2:], default=NEVER)), default=NEVER)
        if self.restart > NEVER or self.finished == self.last_step:
            self.restart = max(self.restart, self.recent)

    def got_over(self, event: AnyEvent) -> bool:
        went_on = max(self.last_step, self.finished)
        if isinstance(event, OomKill | KernelStall) and (event.age_s or 0) > self.stale_s:
            return True
        if isinstance(event, StoreTimeout) or (isinstance(event, NcclTrouble) and event.kind == "retry"):
            return event.time < max(went_on, self.connected)
        if isinstance(event, NcclTrouble | Prompt) or (isinstance(event, NcclInit) and event.state == "started"):
            return event.time < went_on
        if isinstance(event, OomKill | KernelStall | Milestone | NcclCall):
            return event.time < self.recent
        return isinstance(event, TaskExit | Cancelled) and event.time <= self.restart


def _said_done(evidence: Evidence, steps: list[Step]) -> list[float]:
    """When the job said so, or printed its last step."""
    done = [step.time for step in steps[-1:] if step.final and step.unit != "bar"]
    return done + [each.time for each in evidence.events if isinstance(each, Milestone) and each.kind == "finished"]


def _without_old_news(process: Process, order: _Order) -> Process:
    # A thread or a worker can be dead for some steps before it is missed.
    lasting = ("uncaught", "thread", "feeder")
    errors = [each for each in process.errors if each.time > (order.restart if each.kind in lasting else order.recent)]
    if order.finished > NEVER:
        errors = [each for each in errors if each.kind == "uncaught" or each.time > order.finished]
    interrupted = any(thread.signalled for thread in process.threads)
    stale = process.seen <= order.restart if interrupted else process.seen < max(order.last_step, order.finished)
    ending = process.exit if process.exit and process.exit.time > order.restart else None
    if ending and process.multiprocessing and ending.time > order.finished > NEVER:
        ending = None  # workers often end untidily at exit
    return replace(
        process,
        errors=tuple(errors),
        exit=ending,
        threads=() if stale else process.threads,
        memberships=tuple(
            replace(each, pending=tuple(map(replace, each.pending)))
            for each in process.memberships
            if not any(op.timed_out and op.time <= order.restart for op in each.pending)
        ),
    )


def _pending(process: Process) -> list[Operation]:
    return [operation for membership in process.memberships for operation in membership.pending]


def _is_giving_up(error: Error) -> bool:
    return error.kind in ("uncaught", "logged") and (is_echo(error) or bool(message_of(error, Meaning.GAVE_UP)))


def _back_in_its_wait(process: Process, first_timeout: float, cancelled: float) -> Process:
    gave_up = next((error for error in process.errors if _is_giving_up(error)), None)
    errors = _without_relay(_own_errors(process, bool(gave_up), first_timeout, cancelled))
    ending = None if gave_up else _own_exit(process, min(first_timeout, cancelled))
    threads = tuple(map(_spinning_is_waiting, process.threads))
    raised = next((error for error in errors if error.kind == "uncaught"), None)
    if raised and process.multiprocessing:
        ending = ending or Exit(1, raised.time)
    if gave_up and not threads and not _pending(process):
        threads = (Thread(process.pid, stack=gave_up.stack, quotes=gave_up.quotes),)
    return replace(process, errors=errors, exit=ending, threads=threads)


def _own_errors(process: Process, gave_up: bool, first_timeout: float, cancelled: float) -> tuple[Error, ...]:
    """Those that did not follow from the hang.

    A rank that the others timed out on may print its fatal exception only later, once its clean-up has ended. That
    counts, unless it only tells of workers that the launcher's signal reached first.
    """
    waited = gave_up or _pending(process)

    def is_own(error: Error) -> bool:
        if _is_giving_up(error) or (gave_up and error.kind == "handling") or error.time >= cancelled:
            return False
        fatal = error.kind == "uncaught" and not message_of(error, Meaning.WORKER_GONE)
        return error.time < first_timeout or (fatal and not waited)

    return tuple(filter(is_own, process.errors))


def _own_exit(process: Process, aftermath: float) -> Exit | None:
    ending = process.exit
    return None if not ending or ending.asked or ending.time > aftermath or ending.code in FROM_OUTSIDE else ending


def _without_relay(errors: tuple[Error, ...]) -> tuple[Error, ...]:
    """A loader says only that its pin-memory thread has gone. That thread's own exception says why."""
    own = next((e for e in errors if e.kind == "thread" and torch_data.PIN_MEMORY.on(e.stack)), None)
    rest = tuple(error for error in errors if torch_data.PIN_MEMORY_GONE not in error.message)
    if own is None or len(rest) == len(errors):
        return errors
    return tuple(replace(error, kind="uncaught") if error is own else error for error in rest)


def _spinning_is_waiting(thread: Thread) -> Thread:
    """NCCL waits by spinning or napping, which py-spy shows as work or sleep."""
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
    """What one rank's line leaves out of an operation is no difference from the others."""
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
    """The dumped processes that have joined a group, and those that seem to be their siblings."""
    dumped = [process for process in processes if process.rank is None and process.threads]
    if not (joined := [process for process in dumped if process.joined]):
        return []
    parents, launchers = {each.parent for each in joined} - {None}, {each.parent for each in processes}
    others = (each for each in dumped if not (each.joined or each.multiprocessing or each.pid in launchers))
    return joined + [each for each in others if each.parent in parents or each.name == joined[0].name]


def _number(processes: list[Process]) -> list[Process]:
    """Gives ranks to dumps that name none, and returns those. Launchers start ranks in the order of pids."""
    nameless = _nameless_ranks(processes)
    ranked = [process for process in processes if process.rank is not None]
    if len(nameless) < 2 or any(p.threads or p.memberships or p.errors or p.exit for p in ranked):
        return []
    processes[:] = [process for process in processes if process.rank is None]
    for rank, process in enumerate(sorted(nameless, key=lambda each: abs(each.pid))):
        process.rank = rank
    return nameless


def _adopt_workers(processes: list[Process]) -> None:
    """A worker whose parent is not named belongs to the one process that could be waiting for it."""
    shown = [process for process in processes if process.main and not process.multiprocessing]
    fetching = [process for process in shown if process.main and torch_data.DATALOADER.on(process.main.stack)]
    if len(parents := fetching or shown) == 1:
        seen = {process.pid for process in processes if process.threads or process.rank is not None}
        for process in processes:
            if process.multiprocessing and process.parent not in seen:
                process.parent, process.node = parents[0].pid, parents[0].node
