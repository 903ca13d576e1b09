"""Waits on a GPU. An NCCL call returns once it is queued, and the thread stops later, in a synchronisation.

Such a thread waits on its rank's oldest unfinished operation, or else on a kernel of its own. It spins, just as
one that computes does, so a proof needs three witnesses: the probe, that the thread has stayed in one call of a
kind that only waits; the Flight Recorder, that an operation is unfinished; and NVML, that the GPU only spins.
"""

import re

from ....model.collectives import Operation
from ....model.gpus import Load
from ....model.processes import Process
from ....model.threads import Call, Lock, Signal, Thread
from ...devices import Device, devices, name_devices
from ...frames import C10D, find, is_in
from ...job import Actor, JobIndex
from ..assumptions import Assumption
from ..graph import Blocked, Wait
from ..releasers import Releasers
from . import collectives
from .collectives import WORLD, called, deadline_is_near, label

SYNC_S = 2.0
COPY_S = 10.0  # these calls also work on the CPU, where a huge tensor takes them a while

_SYNCS = ("item", "tolist", "synchronize", "_cuda_synchronize", "bool", "float", "int")
_COPIES = ("cpu", "cuda", "to", "copy_", "tensor", "as_tensor", "nonzero")
_SYNC_IN_SOURCE = re.compile(r"\.(item|tolist|cpu|synchronize)\(")
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_PICKLING = ("_object_to_tensor", "_tensor_to_object")
_P2P_CALLS = ("send", "recv", "isend", "irecv", "batch_isend_irecv")

Pending = tuple[str, Operation]  # with the key of its group


class Reader(collectives.Reader):
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        super().__init__(job, releasers)
        self._devices: dict[str, Device] = {device.gpu.uuid: device for device in devices(job)}
        self._queues: dict[int, list[Pending]] = {}
        self._setups: dict[str, Wait] = {}
        self._unissued: dict[tuple[str, int, str], Wait] = {}

    def read(self, actor: Actor) -> Wait | None:
        thread, process = actor.thread, actor.process
        queue = self._queue(process)
        if not actor.is_main or thread.subject(Lock) or thread.subject(Signal):
            return None
        if any(operation.timed_out for _, operation in queue):
            return None
        if not queue and (wait := self._setting_up(actor)):
            return wait
        if not self._seems_to_wait(actor, bool(queue)):
            return None
        if not queue:
            own = self._own_devices(process)
            return Blocked(
                "gpu", f"waits for {name_devices(own) if own else 'its GPU'}", may_move_because="the kernel could end"
            )
        key, oldest = queue[0]
        transfer = _TRANSFER.match(oldest.name)
        wait = Blocked("collective", label(oldest), operation=oldest, group=key, on_gpu=True)
        wait.assume(Assumption.ONE_STREAM)
        if transfer:
            wait.kind, wait.what = "p2p", _transfer_name(transfer[1], self._peer(key, oldest))
        wait.owners = [self._gate(process, key, oldest)]
        # It may be waiting on another stream after all, so whoever could finish an operation there could free it.
        streams = {(group, each.p2p and each.name): (group, each) for group, each in reversed(queue)}
        wait.possible_releasers = [
            self._missing(process, group, each) for group, each in streams.values() if each is not oldest
        ]
        wait.may_move_because = self._doubt(actor, "spinning")
        if any(deadline_is_near(operation.timeout_s, operation.age_s) for _, operation in queue):
            wait.may_move_because = "its time-out is near, or not known"
        return wait

    def _queue(self, process: Process) -> list[Pending]:
        """Its unfinished operations on the GPU, oldest first."""
        if id(process) not in self._queues:
            pending = [(each.group, op) for each in process.memberships for op in each.pending if op.on_gpu]
            self._queues[id(process)] = sorted(pending, key=lambda pair: -(pair[1].age_s or 0))
        return self._queues[id(process)]

    def _own_devices(self, process: Process) -> list[Device]:
        return [self._devices[uuid] for uuid in process.gpus if uuid in self._devices]

    def _loads(self, process: Process) -> set[Load | None]:
        own = self._own_devices(process)
        return {device.load for device in [d for d in own if any(user is process for user in d.users)] or own}

    def _seems_to_wait(self, actor: Actor, has_pending: bool) -> bool:
        """Enough to name a cause, though not to prove it: a full queue of kernels can stop a thread on any line."""
        thread, loads = actor.thread, self._loads(actor.process)
        if find(thread.stack[:1], "torch/autograd/graph.py", "_engine_run_backward"):  # another thread does the work
            return has_pending or "spinning" in loads
        if not thread.stack or loads == {"idle"} or not (loads or has_pending or actor.process.gpus):
            return False
        if thread.native_call and not thread.native_call.seconds:
            return False
        if _in_c10d(thread):
            return has_pending and not self._in_gloo(actor)
        if thread.native_call and thread.native_call.name in _SYNCS:
            return True
        if thread.state not in ("R", ""):
            return False
        earlier = self.job.earlier(actor)
        if earlier and earlier.thread.stack not in ((), thread.stack):
            return False
        in_sync = thread.stack[0].function == "synchronize" or _SYNC_IN_SOURCE.search(self._line(thread))
        return "spinning" in loads or bool(in_sync)

    def _line(self, thread: Thread) -> str:
        return self.job.source(thread.stack[0]).text

    def _in_gloo(self, actor: Actor) -> bool:
        call = actor.thread.subject(Call)
        pending = (operation for each in actor.process.memberships for operation in each.pending)
        on_cpu = call and call.group and self._group(call.group).backend == "gloo"
        return bool(on_cpu) or any(not operation.on_gpu for operation in pending)

    def _doubt(self, actor: Actor, *loads: Load) -> str | None:
        call = actor.thread.native_call
        if call is None:
            return "without a probe's word it could be computing rather than waiting"
        only_waits = call.name in _SYNCS or (_in_c10d(actor.thread) and actor.thread.stack[0].function not in _PICKLING)
        if not only_waits and call.name not in _COPIES:
            return "it is in native code that could be computing rather than waiting"
        if call.seconds < (SYNC_S if only_waits else COPY_S):
            return "it has not been in that call for long"
        found = self._loads(actor.process)
        return None if found and found <= set(loads) else "its GPU could be at work"

    def _gate(self, process: Process, key: str, operation: Operation) -> Wait:
        if not operation.p2p and operation.name != "coalesced":
            return self._operation(key, operation)
        peer = self._peer(key, operation)
        if peer is None or self.job.ranks_are_ambiguous:
            return Blocked("p2p", operation.name, may_move_because="its peer is not known")
        match = self._counterpart(process, key, operation)
        theirs = self._queue(self.job.ranks[peer]) if match else []
        # The transfers of one batch run together.
        under_way = match and (theirs[0][1] is match or any(each.batched for _, each in theirs))
        return Blocked("p2p", operation.name, [] if under_way else [self._arrival(peer, key)], needs_all=True)

    def _is_absent(self, rank: int, key: str, operation: Operation) -> bool:
        """One that has queued it behind another operation is not in it yet."""
        if super()._is_absent(rank, key, operation):
            return True
        queue = self._queue(self.job.ranks[rank])
        same = [group == key and each.seq == operation.seq and not each.p2p for group, each in queue]
        return any(same) and not same[0]

    def _missing(self, process: Process, key: str, operation: Operation) -> Wait:
        """Moves if any rank can move that has yet to issue the operation."""
        identity = (key, operation.seq, operation.name)
        if identity not in self._unissued:
            arrivals = [self._arrival(rank, key) for rank in self._not_issued(process, key, operation)]
            self._unissued[identity] = Blocked("collective", label(operation), possible_releasers=arrivals)
        return self._unissued[identity]

    def _not_issued(self, process: Process, key: str, operation: Operation) -> list[int]:
        members = self._group(key).ranks
        if not operation.p2p:
            return [rank for rank in members if collectives.Reader._is_absent(self, rank, key, operation)]
        if (peer := self._peer(key, operation)) is None:
            return [] if operation.name == "coalesced" else list(members)
        return [] if self._counterpart(process, key, operation) else [peer]

    def _peer(self, key: str, operation: Operation) -> int | None:
        """The recorder names it by its place in the group."""
        transfer, members = _TRANSFER.match(operation.name), self._group(key).ranks
        return members[int(transfer[2])] if transfer and int(transfer[2]) < len(members) else None

    def _counterpart(self, process: Process, key: str, operation: Operation) -> Operation | None:
        peer = self._peer(key, operation)
        other = self.job.ranks.get(peer) if peer is not None else None
        for group, theirs in self._queue(other) if other and not other.exit else ():
            if group == key and theirs.name[:4] != operation.name[:4] and self._peer(key, theirs) == process.rank:
                return theirs
        return None

    def _setting_up(self, actor: Actor) -> Wait | None:
        """The first call on a communicator blocks until its members have met, before anything is recorded."""
        process, call = actor.process, _call_of(actor.thread)
        key = call.group or WORLD
        backend = self._group(key).backend
        if process.rank is None or not _in_c10d(actor.thread) or "nccl" not in backend or "gloo" in backend:
            return None
        function = actor.thread.stack[0].function
        if function in _P2P_CALLS:
            name = "recv" if function.endswith("recv") else "send"
            wait = Blocked("p2p", _transfer_name(name, call.peer), operation=Operation(0, name, p2p=True))
            if call.peer is not None and not self._meets(call.peer, process):
                wait.owners = [self._arrival(call.peer, key)]
        elif (name := called(actor.thread.stack) or "") and not _has_used(process, key):
            wait = Blocked("collective", name, [self._setup(key)], operation=Operation(0, name))
        else:
            return None
        wait.group, wait.on_gpu = key, True
        wait.may_move_because = self._doubt(actor, "idle", "spinning")
        if not wait.owners or self.job.ranks_are_ambiguous:
            wait.may_move_because = "its peer may be on the way"
        elif deadline_is_near(self._timeout(actor), self.job.evidence.quiet_s):
            wait.may_move_because = "its time-out is near, or not known"
        return wait

    def _setup(self, key: str) -> Wait:
        if key not in self._setups:
            absent = [self._arrival(rank, key) for rank in self._group(key).ranks if not self._is_joining(rank, key)]
            self._setups[key] = Blocked("collective", "a new communicator", absent, needs_all=True, group=key)
        return self._setups[key]

    def _is_joining(self, rank: int, key: str) -> bool:
        process = self.job.ranks.get(rank)
        if process is None or process.exit:
            return False
        calls = (_call_of(actor.thread) for actor in self.job.actors(process) if _in_c10d(actor.thread))
        return _has_used(process, key) or any(call.group in (key, None) and call.peer is None for call in calls)

    def _meets(self, rank: int, process: Process) -> bool:
        peer = self.job.ranks.get(rank)
        if peer is None or peer.exit:
            return False
        threads = (actor.thread for actor in self.job.actors(peer) if _in_c10d(actor.thread))
        calls = (_call_of(thread) for thread in threads if thread.stack[0].function in _P2P_CALLS)
        queued = (self._peer(key, operation) for key, operation in self._queue(peer))
        return any(call.peer in (None, process.rank) for call in calls) or process.rank in queued


def _in_c10d(thread: Thread) -> bool:
    return bool(thread.stack) and is_in(thread.stack[0], C10D)


def _call_of(thread: Thread) -> Call:
    """`send` knows its peer, and the `isend` inside it does not."""
    calls = [each for each in thread.subjects if isinstance(each, Call)]
    return next((call for call in calls if call.peer is not None), calls[0] if calls else Call())


def _has_used(process: Process, key: str) -> bool:
    memberships = (each for each in process.memberships if each.group == key and each.recorded)
    return any(each.issued is None or each.issued > 0 for each in memberships)


def _transfer_name(name: str, peer: int | None) -> str:
    return name if peer is None else f"{name} {'to' if name == 'send' else 'from'} rank {peer}"
