"""Reads waits on a GPU. A call such as NCCL's returns once it is queued, and the thread stops later.

It then spins, just as one that computes does. So a proof needs three witnesses: the probe, that the thread has stayed
in one call; the Flight Recorder, that an operation cannot end; and NVML, that the GPU only spins. If that call is of a
kind that only waits, the thread's part is a fact. In a kernel launch or in `backward` it is only likely.
"""

import re
from functools import cached_property

from ....libraries import c10d, library_top, nccl
from ....libraries.torch_core import AUTOGRAD_ENGINE
from ....model.collectives import Operation
from ....model.processes import Process
from ....model.threads import Call, Lock, Signal, Thread
from ...devices import name_devices
from ...job import Actor
from ..assumptions import Guess
from ..graph import Blocked, Wait
from ..releasers import is_parked
from .members import NEAR_DEADLINE, WORLD, Members, called, deadline_is_near, membership_of, transfer_label
from .streams import Streams

SYNC_S = 2.0  # longer than nccl2 takes to record that an operation has ended
LAUNCH_S = 5.0

_SYNC_IN_SOURCE = re.compile(r"\.(item|tolist|cpu|synchronize)\(")


class GpuWaits:
    def __init__(self, members: Members) -> None:
        self._job, self._members, self._streams = members.job, members, Streams(members)
        self._set_ups: dict[str, Wait] = {}

    def read(self, actor: Actor) -> Wait | None:
        thread, process = actor.thread, actor.process
        if thread.subject(Lock) or thread.subject(Signal):
            return None
        if not actor.is_main:
            return self._of_autograd(actor)
        queue = self._streams.queue(process)
        if not queue:
            return self._leaving(actor) or self._setting_up(actor) or self._on_own_kernel(actor)
        if not self._seems_to_wait(actor) and not any(operation.timed_out for _, operation in queue):
            return None
        wait = self._streams.wait_for(
            process, bool(thread.native_call and thread.native_call.name in nccl.DEVICE_SYNCS)
        )
        wait.possible_releasers = [*wait.possible_releasers, *self._autograd_threads(actor)]
        if set_up := self._setting_up(actor):
            wait.possible_releasers.append(set_up)
        return self._vouch(actor, wait)

    def behind_a_mismatch(self, actor: Actor, own: Wait) -> Wait:
        """Return the wait of the rank's GPU in place of a thread's `own`, if that GPU can never finish its collective.

        Python runs ahead, so it may by now be sleeping or polling anywhere. That is not why the job has stopped.
        """
        if own.on_gpu or not (actor.is_main and own.may_move_because and self._streams.queue(actor.process)):
            return own
        wait = self._streams.wait_for(actor.process, all_streams=False)
        if not any(gate in self._members.doomed or gate in self._members.unequal for gate in wait.owners):
            return own
        wait.may_move_because = "its Python has gone on, and does not wait for its GPU"
        return wait

    def _on_own_kernel(self, actor: Actor) -> Wait | None:
        if not self._seems_to_wait(actor):
            return None
        own = self._streams.devices_of(actor.process)
        return Wait(
            "gpu", f"waits for {name_devices(own) if own else 'its GPU'}", may_move_because="the kernel could end"
        )

    def _seems_to_wait(self, actor: Actor) -> bool:
        """Return whether the thread looks as if it waits for its GPU. That can name a cause, but proves nothing."""
        thread, process = actor.thread, actor.process
        loads, has_pending = self._streams.loads(process), bool(self._streams.queue(process))
        if process.exiting:  # torch's exit handlers wait for the GPU
            return "spinning" in loads
        if _in_backward(thread) or not (thread.stack or thread.state):  # another thread does the work; a mere dump
            return (has_pending and not _waits_on_cpu(process)) or ("spinning" in loads and bool(thread.stack))
        if not thread.stack or (thread.native_call and not thread.native_call.seconds):
            return False
        if has_pending and c10d.makes_a_collective(thread.stack[0]):  # As in DDP's constructor, which polls for it.
            return not _waits_on_cpu(process)
        if _in_c10d(thread):
            group = _call_of(thread).group
            blocks = group and thread.state != "R" and not self._members.is_on_stream(group)
            return has_pending and not blocks and not _waits_on_cpu(process)
        return (
            loads != {"idle"} and bool(loads or has_pending or process.gpus) and self._spins(actor, "spinning" in loads)
        )

    def _spins(self, actor: Actor, gpu_spins: bool) -> bool:
        thread, earlier = actor.thread, self._job.earlier(actor)
        if thread.native_call and thread.native_call.name in nccl.SYNCS:
            return True
        # A spin may nap between its polls, so one look at the same call is enough.
        was_running = bool(thread.native_call and earlier and earlier.thread.state == "R")
        has_moved = earlier is not None and earlier.thread.stack not in ((), thread.stack)
        if has_moved or not (thread.state in ("R", "") or was_running):
            return False
        top = thread.stack[0]
        return gpu_spins or top.function == "synchronize" or bool(_SYNC_IN_SOURCE.search(self._job.source(top).text))

    def _vouch(self, actor: Actor, wait: Wait) -> Wait:
        """Return `wait`, marked as able to end unless the thread has spent seconds in one call that awaits its GPU."""
        thread, call = actor.thread, actor.thread.native_call
        in_backend = _in_c10d(thread) and thread.stack[0] not in c10d.OBJECT_COPIES
        only_waits = in_backend or (call is not None and call.name in nccl.SYNCS)
        if not only_waits:
            wait.note_guess(Guess.IN_LAUNCH)
        if call is None:
            wait.may_move_because = "without a probe's word it could be computing rather than waiting"
        elif call.seconds < (SYNC_S if only_waits else LAUNCH_S):
            wait.may_move_because = "it has not been in that call for long"
        elif call.name == "wait" and ".wait()" not in self._job.source(thread.stack[0]).text and not in_backend:
            wait.may_move_because = "its wait may have a time-out"
        return wait

    def _autograd_threads(self, main: Actor) -> list[Actor]:
        """Return the autograd threads that a thread in `backward` may be waiting for, except spinning native ones."""
        side = self._job.actors(main.process)[1:] if _in_backward(main.thread) else []
        asleep = (a for a in side if "autograd" in a.thread.name and a.thread.state != "R" and not is_parked(a))
        return [*asleep, *(each for each in side if _is_called_from_native_code(each.thread))]

    def _of_autograd(self, actor: Actor) -> Wait | None:
        """Return the wait of an autograd thread that spins in a hook, such as FSDP's, while `backward` waits for it."""
        main = self._job.main(actor.process)
        spins = actor.thread.state in ("R", "") and _is_called_from_native_code(actor.thread)
        if not (spins and _in_backward(main.thread) and self._streams.queue(actor.process)):
            return None
        wait = Blocked("gpu", "waits for its GPU", [main], on_gpu=True)
        wait.note_guess(Guess.IN_LAUNCH)
        return wait

    def _leaving(self, actor: Actor) -> Wait | None:
        """Return the wait of a thread in `destroy_process_group` for ranks with unfinished collectives, or None."""
        thread, key = actor.thread, _call_of(actor.thread).group or WORLD
        if not (thread.native_call and _is_leaving(thread) and self._busy_ranks.owners):
            return None
        name = "destroy_process_group"
        wait = Blocked("collective", name, [self._busy_ranks], on_gpu=True, operation=Operation(0, name), group=key)
        if self._members.group(key).name != "0":  # a rank that destroys the default group issues nothing more
            wait.note_guess(Guess.IN_LAUNCH)
        return self._vouch(actor, wait)

    @cached_property
    def _busy_ranks(self) -> Wait:
        ranks = self._job.ranks.items()
        busy = (rank for rank, each in ranks if not each.exit and (self._streams.queue(each) or _waits_on_cpu(each)))
        return Blocked("collective", "any rank", [self._members.arrival(rank) for rank in busy])

    def _setting_up(self, actor: Actor) -> Wait | None:
        """Return the wait of a thread in a group's first NCCL call, which blocks, unrecorded, until all ranks join."""
        thread, process, call = actor.thread, actor.process, _call_of(actor.thread)
        key = call.group or WORLD
        backend, own = self._members.backend(key), membership_of(process, key)
        if not (_in_c10d(thread) and backend and backend.meets_at_first_call and own and own.recorded):
            return None
        if thread.stack[0] in c10d.TRANSFERS:
            name = "recv" if thread.stack[0].function.endswith("recv") else "send"
            lacks = call.peer is not None and not self._meets(call.peer, process)
            owners = [self._members.arrival(call.peer)] if lacks and call.peer is not None else []
            wait = Blocked("p2p", transfer_label(name, call.peer), owners, operation=Operation(0, name, p2p=True))
        elif (name := called(thread.stack) or "") and own.issued == 0:
            wait = Blocked("collective", name, [self._set_up(key)], operation=Operation(0, name))
        else:
            return None
        wait.group, wait.on_gpu = key, True
        wait.may_move_because = (
            self._streams.why_it_could_work(process) if wait.owners else "its peer may be on the way"
        )
        if deadline_is_near(self._members.timeout_s(actor), self._job.evidence.quiet_s):
            wait.may_move_because = NEAR_DEADLINE
        return self._vouch(actor, wait)

    def _set_up(self, key: str) -> Wait:
        if key not in self._set_ups:
            absent = [self._members.arrival(r) for r in self._members.group(key).ranks if not self._may_join(r, key)]
            self._set_ups[key] = Blocked("collective", "a new communicator", absent, needs_all=True, group=key)
        return self._set_ups[key]

    def _threads_in_c10d(self, rank: int) -> list[Thread]:
        process = self._job.ranks.get(rank)
        return [each for each in process.threads if _in_c10d(each)] if process and not process.exit else []

    def _may_join(self, rank: int, key: str) -> bool:
        """Return whether a rank is setting up the NCCL communicator of process group `key`, or may have done so."""
        process = self._job.ranks.get(rank)
        own = membership_of(process, key) if process and not process.exit else None
        calls = map(_call_of, self._threads_in_c10d(rank))
        return bool(own and own.issued != 0) or any(call.group in (key, None) and call.peer is None for call in calls)

    def _meets(self, rank: int, process: Process) -> bool:
        """Return whether a rank is sending to or receiving from this process, or has such a call queued."""
        calls = (_call_of(each) for each in self._threads_in_c10d(rank) if each.stack[0] in c10d.TRANSFERS)
        queue = self._streams.queue(peer) if (peer := self._job.ranks.get(rank)) and not peer.exit else []
        queued = (self._streams.peer(*pair) for pair in queue)
        return any(call.peer in (None, process.rank) for call in calls) or process.rank in queued


def _in_c10d(thread: Thread) -> bool:
    return bool(thread.stack) and thread.stack[0] in c10d.C10D


def _in_backward(thread: Thread) -> bool:
    return bool(thread.stack) and thread.stack[0] in AUTOGRAD_ENGINE


def _is_leaving(thread: Thread) -> bool:
    return _in_c10d(thread) and bool(c10d.LEAVING.on(library_top(thread.stack)))


def _is_called_from_native_code(thread: Thread) -> bool:
    return bool(thread.stack) and not thread.origin and not thread.stack[-1].function.startswith("_bootstrap")


def _waits_on_cpu(process: Process) -> bool:
    return any(not (each.on_gpu or each.is_transfer) for own in process.memberships for each in own.pending)


def _call_of(thread: Thread) -> Call:
    """Return the arguments of the thread's torch.distributed call, preferring a frame that names the peer."""
    calls = [each for each in thread.subjects if isinstance(each, Call)]
    return next((call for call in calls if call.peer is not None), calls[0] if calls else Call())
