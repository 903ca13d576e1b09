"""A collective waits for the members that are not in it; a send or a receive, for its peer."""

from ....libraries import library_top, once_per_stack
from ....libraries.base import Role
from ....libraries.openmp import is_openmp
from ....model.base import Stack
from ....model.collectives import Group, Membership, Operation
from ....model.processes import Process
from ....model.threads import Call, Handle, Lock, Signal
from ...frames import C10D, is_in
from ...job import Actor, JobIndex
from ..assumptions import Assumption
from ..graph import Blocked, Wait
from ..releasers import COMMUNICATE, Releasers

DEADLINE_MARGIN_S = 60
MOST_PEERS = 64  # the ranks of a larger group share one node for "any of us"
WORLD = ""  # stands for all ranks, where the evidence names no group

P2P = ("send", "recv")
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "monitored_barrier"),
    *("barrier", "broadcast", "gather", "reduce", "scatter", *P2P),
)
_HIDDEN = {
    "_engine_run_backward": "all_reduce",
    "backward": "all_reduce",
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_module_states": "broadcast",
    "_pre_forward": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
}


def deadline_is_near(timeout_s: float | None, waited_s: float | None) -> bool:
    return timeout_s is None or waited_s is None or timeout_s - waited_s <= DEADLINE_MARGIN_S


@once_per_stack
def called(stack: Stack) -> str | None:
    """The collective that a stack is in. Empty: one that torch makes, of a kind that the stack does not tell."""
    inside = library_top(stack)
    if not inside or "torch/" not in inside[0].file:
        return "" if inside and "/torchinductor_" in inside[0].file else None
    for frame in inside[:3]:
        if is_in(frame, C10D):
            name = frame.function.lstrip("_")
            return next((each for each in _COLLECTIVES if name.startswith(each)), None)
    if inside[0].function in _HIDDEN:
        return _HIDDEN[inside[0].function]
    distributed = ("torch/distributed/", "torch/nn/parallel/", "torch/futures/", "/torchinductor_")
    return "" if any(part in frame.file for frame in inside[:6] for part in distributed) else None


def label(operation: Operation) -> str:
    return f"{operation.name} #{operation.seq}" if operation.seq else operation.name


class Reader:
    """Keeps one node per operation and per absent rank, so that the graph grows in step with the job."""

    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self.job, self._releasers = job, releasers
        self._operations: dict[tuple[str, int, str], Wait] = {}
        self._arrivals: dict[tuple[int, str], Wait] = {}
        self._unlisted: dict[str, Group] = {}
        self._anyone: dict[str, Wait] = {}
        self._links_idle: bool | None = None

    def read(self, actor: Actor) -> Wait | None:
        thread, process = actor.thread, actor.process
        if process.rank is None or thread.subject(Lock) or thread.subject(Signal):
            return None
        name, handle = called(thread.stack), thread.subject(Handle)
        on_work = bool(handle and handle.kind == "work") or self._seems_to_wait_on_work(actor)
        pending = [(each.group, operation) for each in process.memberships for operation in each.pending]
        if timed_out := [pair for pair in pending if pair[1].timed_out and actor.is_main]:
            return self._collective(actor, timed_out[:1])
        if thread.state == "R" or (thread.syscall and thread.syscall.kind != "futex"):
            return None
        if thread.syscall and is_openmp(thread.syscall):  # computing, with a collective in flight
            return None
        if actor.role is Role.COMMUNICATION and pending:  # its callbacks run when one of them finishes
            return self._collective(actor, pending)
        if name in P2P or (on_work and not pending):
            return self._p2p(actor, name if name in P2P else None)
        if name is None and not on_work and (thread.stack or not actor.is_main):
            return None
        if pending and name != "monitored_barrier":
            own = [pair for pair in pending if pair[1].thread == thread.ident]
            blocking_call = own and thread.stack and is_in(thread.stack[0], C10D)
            if blocking_call:
                return self._collective(actor, [min(own, key=lambda pair: (pair[1].age_s or 0, -pair[1].seq))])
            return self._collective(actor, pending, on_work=on_work)
        unrecorded = name == "monitored_barrier" or not any(each.recorded for each in process.memberships)
        return self._inferred(actor, name) if unrecorded and name is not None else None

    def _seems_to_wait_on_work(self, actor: Actor) -> bool:
        stack = actor.thread.stack
        return (
            actor.process.probe == "absent"
            and bool(stack)
            and ".wait()" in self.job.source(stack[0]).text
            and not library_top(stack)
        )

    def _group(self, key: str) -> Group:
        found = self.job.now.groups.get(key)
        if found and found.ranks:
            return found
        if key not in self._unlisted:
            self._unlisted[key] = self._infer_group(key)
        return self._unlisted[key]

    def _infer_group(self, key: str) -> Group:
        if key not in (WORLD, "0"):
            return Group(tuple(r for r, p in self.job.ranks.items() if _membership(p, key)))
        sizes = (process.world_size or 0 for process in self.job.ranks.values())
        return Group(tuple(range(max([*sizes, max(self.job.ranks, default=-1) + 1]))))

    def _collective(self, actor: Actor, pending: list[tuple[str, Operation]], on_work: bool = False) -> Wait:
        """Which of several unfinished operations it waits on is not known, so any of them may free it."""
        group, operation = pending[0]
        gates = [self._operation(key, each) for key, each in pending]
        wait = Blocked("collective", label(operation), gates, operation=operation, group=group)
        # In backward it may just as well be waiting for autograd's own thread.
        wait.possible_releasers = [
            a for a in self.job.actors(actor.process) if a.thread.state == "R" and "autograd" in a.thread.name
        ]
        if any(deadline_is_near(each.timeout_s, each.age_s) for _, each in pending):
            wait.may_move_because = "its time-out is near, or not known"
        elif on_work and actor.thread.syscall and actor.thread.syscall.timed:
            wait.may_move_because = "its wait has a time-out"
        return wait

    def _operation(self, key: str, operation: Operation) -> Wait:
        identity = (key, operation.seq, operation.name)
        if identity not in self._operations:
            absent = [rank for rank in self._group(key).ranks if self._is_absent(rank, key, operation)]
            arrivals = [self._arrival(rank, key) for rank in absent]
            gate = Blocked("collective", label(operation), arrivals, needs_all=True, operation=operation, group=key)
            if self.job.ranks_are_ambiguous:
                gate.may_move_because = "several processes claim one rank"
            living = (each for rank in absent if (each := self.job.ranks.get(rank)) and not each.exit)
            records = (_membership(process, key) for process in living)
            if operation.seq and not all(each and each.recorded and each.issued is not None for each in records):
                gate.assume(Assumption.UNSEEN_RECORDS)
            self._operations[identity] = gate
        return self._operations[identity]

    def _is_absent(self, rank: int, key: str, operation: Operation) -> bool:
        process = self.job.ranks.get(rank)
        if process is None or process.exit:
            return True
        if not operation.seq:
            if any(op.timed_out and op.name == operation.name for each in process.memberships for op in each.pending):
                return False  # old watchdogs print no number
            return all(called(actor.thread.stack) not in (operation.name, "") for actor in self.job.actors(process))
        membership = _membership(process, key)
        if membership is None or membership.issued is None or not membership.recorded:
            return True
        for theirs in membership.pending:
            if theirs.seq == operation.seq and not theirs.p2p:
                return theirs.name != operation.name
        return membership.issued < operation.seq

    def _arrival(self, rank: int, key: str) -> Wait:
        if (rank, key) not in self._arrivals:
            process = self.job.ranks.get(rank)
            arrival = self._arrivals[rank, key] = Blocked("collective", f"rank {rank}", rank=rank)
            if process is None:
                arrival.may_move_because = "it was not seen"
            elif not process.exit:
                main, *side = self.job.actors(process)
                arrival.owners = [main]
                self._releasers.sort(arrival, side, COMMUNICATE)
        return self._arrivals[rank, key]

    def _inferred(self, actor: Actor, name: str) -> Wait:
        call = actor.thread.subject(Call)
        key = call.group if call and call.group else WORLD
        wait = self._collective(
            actor,
            [
                (
                    key,
                    Operation(0, name or "collective", timeout_s=self._timeout(actor), age_s=self.job.evidence.quiet_s),
                )
            ],
        )
        wait.assume(Assumption.READ_FROM_STACK)
        if not name or not self._are_links_idle():
            wait.may_move_because = "ranks may still be exchanging data"
        return wait

    def _p2p(self, actor: Actor, name: str | None) -> Wait:
        call = actor.thread.subject(Call) or Call()
        key = call.group or WORLD
        what = name or "an isend or irecv"
        if call.peer is not None:
            what += f" {'to' if name == 'send' else 'from'} rank {call.peer}"
        wait = Blocked(
            "p2p",
            what,
            self._any_peer(actor, key) if call.peer is None else [self._arrival(call.peer, key)],
            operation=Operation(0, name or "p2p", p2p=True),
            group=key,
        )
        if deadline_is_near(self._timeout(actor), self.job.evidence.quiet_s) or (
            not name and self._may_be_timed(actor)
        ):
            wait.may_move_because = "its time-out is near, or not known"
        elif not self._are_links_idle() or self.job.ranks_are_ambiguous:
            wait.may_move_because = "ranks may still be exchanging data"
        return wait

    def _any_peer(self, actor: Actor, key: str) -> list[Wait]:
        members = self._group(key).ranks
        if len(members) <= MOST_PEERS:
            return [self._arrival(rank, key) for rank in members if rank != actor.process.rank]
        if key not in self._anyone:
            self._anyone[key] = Blocked("p2p", "any rank", [self._arrival(rank, key) for rank in members])
        return [self._anyone[key]]

    def _may_be_timed(self, actor: Actor) -> bool:
        """Gloo's own wait is always timed, so only the source shows a time-out that the user passed."""
        return ".wait()" not in self.job.source(actor.thread.stack[0]).text

    def _timeout(self, actor: Actor) -> float | None:
        call = actor.thread.subject(Call) or Call()
        keys = [call.group] if call.group else [each.group for each in actor.process.memberships]
        timeouts = [self._group(key).timeout_s or 0.0 for key in keys]
        return call.timeout_s or min(timeouts, default=None)

    def _are_links_idle(self) -> bool:
        """Gloo records no send or receive, so a transfer in progress shows only in its sockets and threads."""
        if self._links_idle is None:
            self._links_idle = all(self._is_silent(process) for process in self.job.ranks.values() if not process.exit)
        return self._links_idle

    def _is_silent(self, process: Process) -> bool:
        sockets = [each for each in (process.descriptors or {}).values() if each.state == "established"]
        network = [actor for actor in self.job.actors(process) if "gloo" in actor.thread.name]
        earlier = (self.job.earlier(actor) or actor for actor in network)
        same = all(then.thread.io_bytes == now.thread.io_bytes for then, now in zip(earlier, network, strict=True))
        return same and not any(each.unsent for each in sockets)


def _membership(process: Process, key: str) -> Membership | None:
    return next((each for each in process.memberships if each.group == key), None)
