"""Turns the evidence of a log back to the moment of the hang, so that it can be read like a live job's.

A log holds things that the job got over, and things that only followed from the hang: time-outs, aborts and
the launcher's signals. The first are dropped. Of the second, each victim is put back where it was waiting.
In a log, `time` is the order of lines.
"""

import re
import signal
from dataclasses import dataclass

from msgspec.structs import replace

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
from ..model.processes import Error, Exit, Process
from ..model.ranks import NUMBERED
from ..model.threads import Thread
from .causes.crash import is_echo
from .causes.gpu_faults import STALE_S
from .frames import C10D, DATALOADER, find
from .proof.waits.collectives import called

NEVER = float("-inf")
RECENT_STEPS = 3  # an error that this many step lines follow did not stop the job

_GAVE_UP = re.compile(
    r"NCCL error|NCCL communicator was aborted|Watchdog caught|DataLoader timed out|waiting for clients"
    r"|client socket has|store based barrier|connect\(\) timed out|^Rendezvous\w+Error|^BdbQuit"
)


@dataclass(frozen=True)
class Past:
    evidence: Evidence
    victims: list[tuple[Process, Error]]  # with the exception that ended each one's wait
    timed_out: bool  # some wait lasted until its time-out
    ended: bool
    finished: bool  # by its own word
    invented_ranks: bool = False


def rewind(evidence: Evidence) -> Past:
    now = evidence.snapshots[-1] if evidence.snapshots else Snapshot()
    order = _Order(evidence, now)
    events = tuple(event for event in evidence.events if not order.got_over(event))
    processes = [_without_old_news(process, order) for process in now.processes]
    victims = [(process, error) for process in processes for error in process.errors if _is_giving_up(error)]
    timeouts = [op for process in processes for op in _pending(process) if op.timed_out]
    ended = any(p.exit or any(e.kind == "uncaught" for e in p.errors) for p in processes if not p.multiprocessing)
    ended |= any(isinstance(event, TaskExit | OomKill) for event in events)
    timed_out = bool(timeouts) or any(re.search(r"(?i)timed? ?out|failed to pass", e.message) for _, e in victims)
    aftermath = min(
        [op.time for op in timeouts] + [event.time for event in events if isinstance(event, Cancelled)],
        default=float("inf"),
    )
    processes = [_back_in_its_wait(process, aftermath) for process in processes]
    _share_what_is_known([op for process in processes for op in _pending(process)], processes)
    numbered = _number(processes)
    _adopt_workers(processes)
    last = replace(now, processes=tuple(processes), gaps=now.gaps + (NUMBERED,) * bool(numbered))
    earlier = tuple(each for each in evidence.snapshots[:-1] if each.time >= order.last_step)
    return Past(
        replace(evidence, snapshots=(*earlier, last), events=events, overdue=evidence.overdue or timed_out),
        victims,
        timed_out,
        ended,
        order.finished > NEVER,
        invented_ranks=any(process.pid < 0 for process in numbered),
    )


class _Order:
    """Up to which line the job is known to have gone on."""

    def __init__(self, evidence: Evidence, now: Snapshot) -> None:
        steps = [event for event in evidence.events if isinstance(event, Step)]
        times = list({(step.unit, step.count): step.time for step in reversed(steps)}.values())[::-1]
        self.stale_s = STALE_S + (evidence.quiet_s or 0)
        self.last_step = max((step.time for step in steps), default=NEVER)
        self.recent = min(times[-RECENT_STEPS:]) if len(times) >= RECENT_STEPS else NEVER
        done = [step.time for step in steps[-1:] if step.final and step.unit != "bar"]
        done += [each.time for each in evidence.events if isinstance(each, Milestone) and each.kind == "finished"]
        self.finished = max((time for time in done if time >= self.last_step), default=NEVER)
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
    text = f"{error.type}: {error.message}"
    return error.kind in ("uncaught", "logged") and (is_echo(error) or bool(_GAVE_UP.search(text)))


def _back_in_its_wait(process: Process, aftermath: float) -> Process:
    gave_up = next((error for error in process.errors if _is_giving_up(error)), None)
    errors = tuple(e for e in process.errors if not _is_giving_up(e) and not (gave_up and e.kind == "handling"))
    errors = _without_relay(tuple(error for error in errors if error.time < aftermath))
    ending, threads = process.exit, tuple(map(_spinning_is_waiting, process.threads))
    raised = next((error for error in errors if error.kind == "uncaught"), None)
    if ending and (gave_up or ending.asked or ending.time > aftermath or ending.code in _FROM_OUTSIDE):
        ending = None
    if raised and process.multiprocessing:
        ending = ending or Exit(1, raised.time)
    if gave_up and not threads and not _pending(process):
        threads = (Thread(process.pid, stack=gave_up.stack, quotes=gave_up.quotes),)
    return replace(process, errors=errors, exit=ending, threads=threads)


_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def _without_relay(errors: tuple[Error, ...]) -> tuple[Error, ...]:
    """A loader says only that its pin-memory thread has gone. That thread's own exception says why."""
    own = next((e for e in errors if e.kind == "thread" and find(e.stack, "_utils/pin_memory.py")), None)
    rest = tuple(error for error in errors if "Pin memory thread exited" not in error.message)
    if own is None or len(rest) == len(errors):
        return errors
    return tuple(replace(error, kind="uncaught") if error is own else error for error in rest)


def _spinning_is_waiting(thread: Thread) -> Thread:
    """NCCL waits by spinning or napping, which py-spy shows as work or sleep."""
    stack = thread.stack
    if find(stack[:1], C10D, "_object_to_tensor", "_tensor_to_object"):  # their copies wait for the stream
        stack = stack[1:]
    in_wrapper = find(stack[:1], "torch/nn/parallel/distributed.py") and called(stack)
    if find(stack[:1], C10D) or in_wrapper or (awaits_gpu(thread) and called(stack) is not None):
        return replace(thread, stack=stack, state="", syscall=None)
    return thread


def awaits_gpu(thread: Thread) -> bool:
    in_driver = thread.syscall and (thread.syscall.library or "").startswith(("libcuda.", "libcudart"))
    return bool(in_driver) or any("torch/cuda/" in f.file and f.function == "synchronize" for f in thread.stack[:1])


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


def _number(processes: list[Process]) -> list[Process]:
    """Dumps often name no rank. A launcher starts them in order, so their pids are the best guide."""
    nameless = [p for p in processes if p.rank is None and p.joined and p.threads]
    parents = {process.parent for process in nameless} - {None}
    siblings = [p for p in processes if p.rank is None and p.threads and not p.joined and not p.multiprocessing]
    launchers = {process.parent for process in processes}
    nameless += [
        process
        for process in siblings
        if nameless and process.pid not in launchers and (process.parent in parents or process.name == nameless[0].name)
    ]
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
    fetching = [process for process in shown if process.main and find(process.main.stack, DATALOADER)]
    if len(parents := fetching or shown) == 1:
        seen = {process.pid for process in processes if process.threads or process.rank is not None}
        for process in processes:
            if process.multiprocessing and process.parent not in seen:
                process.parent, process.node = parents[0].pid, parents[0].node
