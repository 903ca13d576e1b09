"""Works out what holds up the operations that a rank has queued on its GPU, whatever its threads are doing.

The recorder shows what is unfinished, and not on which stream. The oldest operation is taken to hold up the rest. That
is a fact only if the call made its stream wait, or if the operation can never end anyway. Otherwise it rests on the
GPU's readings: a GPU that only spins would by now have finished whatever was free to finish. The first operation of
every other lane (a group's collectives, or one direction to one peer) may release the rank as well.

Holes: collectives that a CUDA graph replays are not recorded, and the parts of a batch have only the batch's state.
"""

import re
from collections.abc import Callable
from itertools import dropwhile, takewhile

from ....libraries import c10d
from ....libraries.torch_core import BACKWARD
from ....model.collectives import Operation
from ....model.gpus import Load
from ....model.processes import Process
from ...devices import Device, devices
from ..assumptions import Guess
from ..graph import Blocked, Node, Wait
from .members import NEAR_DEADLINE, Members, Pending, Standing, deadline_is_near, label, transfer_label

_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_MAY_BE_ASYNC = re.compile(r"async_op|True|\*\*|[^)]$|^$")  # in the line that made a call; it may go on below


class Streams:
    def __init__(self, members: Members) -> None:
        self._job, self._members = members.job, members
        self._devices = {device.gpu.uuid: device for device in devices(members.job)}
        self._queues: dict[int, list[Pending]] = {}
        self._ended: dict[object, bool] = {}
        self._nodes: dict[int, Wait] = {}
        self._unfilled: list[tuple[Wait, Process]] = []  # a chain through all ranks is too deep to recurse along
        self._queued: dict[Node, Wait] = {}  # for a rank that has queued a collective behind another, its queue
        self._lenient: dict[Wait, Wait] = {}

    def queue(self, process: Process) -> list[Pending]:
        """Return the rank's unfinished operations on the GPU, oldest first."""
        if id(process) not in self._queues:
            pending = [(each.group, op) for each in process.memberships for op in each.pending if op.on_gpu]
            pending.sort(key=lambda pair: -(pair[1].age_s or 0))
            if process.exiting:
                pending = list(dropwhile(lambda pair: self._may_have_ended(*pair), pending))
            self._queues[id(process)] = pending
        return self._queues[id(process)]

    def _may_have_ended(self, key: str, operation: Operation) -> bool:
        """Return whether an operation that was unfinished when its rank's Python ended could have finished since."""
        if operation.is_transfer:
            return True
        identity = (key, operation.seq, operation.name, operation.payload)
        if identity not in self._ended:
            self._ended[identity] = all(
                self._has_joined(rank, key, operation) for rank in self._members.group(key).ranks
            )
        return self._ended[identity]

    def _has_joined(self, rank: int, key: str, operation: Operation) -> bool:
        standing, _ = self._members.standing(rank, key, operation)
        return standing is Standing.PAST or (standing is Standing.ISSUED and self._job.ranks[rank].exiting)

    def devices_of(self, process: Process) -> list[Device]:
        return [self._devices[uuid] for uuid in process.gpus if uuid in self._devices]

    def loads(self, process: Process) -> set[Load | None]:
        own = self.devices_of(process)
        return {device.load for device in [d for d in own if any(user is process for user in d.users)] or own}

    def why_it_could_work(self, process: Process) -> str | None:
        """Return why the rank's GPU may be doing real work, or None if it only spins or waits to connect."""
        connecting = c10d.C10D.on(self._job.main(process).thread.stack[:1])
        loads = self.loads(process)
        return (
            None
            if loads and loads <= {"spinning", "idle" if connecting else "spinning"}
            else "its GPU could be at work"
        )

    def peer(self, key: str, operation: Operation) -> int | None:
        """Return the global rank at the other end of a send or receive, which the recorder names within the group."""
        transfer, ranks = _TRANSFER.match(operation.name), self._members.group(key).ranks
        return ranks[int(transfer[2])] if transfer and int(transfer[2]) < len(ranks) else None

    def wait_for(self, process: Process, all_streams: bool) -> Wait:
        """Return a thread's wait for its rank's queued GPU collectives. `all_streams` means a device-wide sync."""
        wait = self._fill(Blocked("collective", "", on_gpu=True), process, all_streams)
        while self._unfilled:
            self._fill(*self._unfilled.pop(), all_streams=False)
        return wait

    def _node(self, process: Process) -> Wait:
        """Return the wait-for graph node that stands for the end of this rank's oldest queued GPU operation."""
        if id(process) not in self._nodes:
            self._nodes[id(process)] = Blocked("collective", "")
            self._unfilled.append((self._nodes[id(process)], process))
        return self._nodes[id(process)]

    def _fill(self, wait: Wait, process: Process, all_streams: bool) -> Wait:
        queue = self.queue(process)
        key, oldest = wait.group, wait.operation = queue[0]
        if oldest.is_transfer:
            wait.kind, wait.what = "p2p", transfer_label(oldest.name.partition(" ")[0], self.peer(key, oldest))
            gate = self._transfers(process)
        else:
            wait.what, gate = label(oldest), self._members.gate(key, oldest, self._delay)
        lanes = {(group, each.is_transfer and each.name): (group, each) for group, each in reversed(queue)}
        wait.owners = [gate]
        wait.possible_releasers = [self._any_change(process, *pair) for pair in lanes.values() if pair[1] is not oldest]
        holds_up = all_streams or gate in self._members.doomed or self._made_stream_wait(process, oldest)
        if not holds_up or self._members.is_one_sided(key, oldest):
            wait.note_guess(Guess.ONLY_SPINS)
        wait.may_move_because = self._doubt(process)
        return wait

    def _doubt(self, process: Process) -> str | None:
        if any(deadline_is_near(each.timeout_s, each.age_s) for _, each in self.queue(process)):
            return NEAR_DEADLINE
        if any(each.unrecorded_because and self._members.is_on_stream(each.group) for each in process.memberships):
            return "some of its operations were not seen"
        return self.why_it_could_work(process)

    def _made_stream_wait(self, process: Process, operation: Operation) -> bool:
        """Return whether a collective was issued without `async_op`. DDP's count, as `backward` waits for them."""
        stack = operation.stack
        if not c10d.C10D.on(stack[:1]):
            from_autograd = not stack and operation.thread not in (None, self._job.main(process).thread.ident)
            return from_autograd or bool(BACKWARD.on(stack[:3]))
        caller = c10d.caller_of(stack)
        return caller is not None and not _MAY_BE_ASYNC.search(self._job.source(caller).text)

    def _delay(self, rank: int, theirs: Operation) -> Wait | None:
        """Return the wait that keeps a rank from running a collective that it has queued, or None if nothing does."""
        process = self._job.ranks[rank]
        key, oldest = next(iter(self.queue(process)), ("", theirs))
        if oldest is not theirs:
            behind = Blocked("collective", f"rank {rank}", [self._node(process)], rank=rank)
            self._queued[behind] = self._node(process)
            return behind
        if self._members.is_one_sided(key, theirs) and (reason := self.why_it_could_work(process)):
            return Wait("gpu", f"the GPU of rank {rank}", may_move_because=reason)
        return None

    def _any_change(self, process: Process, key: str, operation: Operation) -> Wait:
        """Return a wait-for graph node for a later GPU operation, which proceeds if any rank that it lacks does."""
        if operation.is_transfer:
            return Blocked("p2p", operation.name, possible_releasers=self._other_end(process, key, operation))
        gate = self._members.gate(key, operation, self._delay)
        if gate not in self._lenient:
            # Those that have queued it are not missing from it, so their queues stand here without their ranks.
            lacking = [self._queued.get(each, each) for each in gate.owners]
            self._lenient[gate] = Blocked("collective", gate.what, possible_releasers=lacking)
        return self._lenient[gate]

    def _first_batch(self, process: Process) -> list[Pending]:
        """Return the rank's oldest queued operation, with the sends and receives that were batched with it."""
        queue = self.queue(process)
        return list(takewhile(lambda pair: pair[1].batched or c10d.BATCH.on(pair[1].stack[:4]), queue)) or queue[:1]

    def _transfers(self, process: Process) -> Wait:
        """Return the wait-for graph node for a rank's oldest batch of sends and receives, which any peer may end."""
        batch = self._first_batch(process)
        gate = Blocked("p2p", batch[0][1].name, [end for pair in batch for end in self._other_end(process, *pair)])
        if all(self._is_matched(process, *pair, self._first_batch) for pair in batch):
            gate.owners, gate.needs_all = [], True  # it is under way
        return gate

    def _other_end(self, process: Process, key: str, operation: Operation) -> list[Wait]:
        peer = self.peer(key, operation)
        if peer is None:
            return [Wait("p2p", operation.name, may_move_because="its peer is not known")]
        is_queued = self._is_matched(process, key, operation, self.queue)
        # What seems the other half may be a part that was delivered long ago, so the peer's next call counts too.
        return [self._members.arrival(peer), *([self._node(self._job.ranks[peer])] if is_queued else [])]

    def _is_matched(
        self, process: Process, key: str, operation: Operation, among: Callable[[Process], list[Pending]]
    ) -> bool:
        """Return whether the peer of a send or receive has the matching call in the list `among(peer)`."""
        other = self._job.ranks.get(peer) if (peer := self.peer(key, operation)) is not None else None
        return any(
            group == key and theirs.name[:4] != operation.name[:4] and self.peer(key, theirs) == process.rank
            for group, theirs in (among(other) if other and not other.exit else ())
        )
