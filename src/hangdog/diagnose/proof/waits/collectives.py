"""Reads waits in collectives, sends and receives of a backend that blocks the calling thread, as Gloo does."""

from functools import cached_property

from ....libraries import c10d, library_top, waits_on_work
from ....libraries.base import Role
from ....libraries.openmp import is_openmp
from ....model.collectives import Operation
from ....model.processes import Process
from ....model.threads import Call, Handle, Lock, Signal
from ...job import Actor
from ..assumptions import Guess
from ..graph import Blocked, Wait
from ..releasers import WAKE
from .members import (
    NEAR_DEADLINE,
    WORLD,
    Members,
    Pending,
    called,
    deadline_is_near,
    kernel_deadline_is_near,
    label,
    transfer_label,
)

MOST_PEERS = 64  # the ranks of a larger group share one node for "any of us"
EXCHANGING = "ranks may still be exchanging data"


class CollectiveWaits:
    def __init__(self, members: Members) -> None:
        self._job, self._members = members.job, members

    def read(self, actor: Actor) -> Wait | None:
        thread, process = actor.thread, actor.process
        if process.rank is None or thread.subject(Lock) or thread.subject(Signal):
            return None
        pending = [(each.group, operation) for each in process.memberships for operation in each.pending]
        if timed_out := [pair for pair in pending if pair[1].timed_out and actor.is_main]:
            return self._collective(actor, timed_out[:1])
        if (own := [pair for pair in pending if pair[1].thread == thread.ident]) and self._polls_its_work(actor):
            wait = self._collective(actor, own)
            wait.may_move_because = "its loop polls the collective, and may give up"
            return wait
        call = thread.syscall
        if thread.state == "R" or (call and (call.kind != "futex" or is_openmp(call))):
            return None  # computing, perhaps with a collective in flight
        # Gloo marks a transfer as finished only once it has been waited for.
        pending = [(key, each) for key, each in pending if not each.is_transfer and not (each.on_gpu and thread.state)]
        if actor.role is Role.COMMUNICATION and pending:  # its callbacks run when one of them finishes
            return self._collective(actor, pending)
        return self._by_call(actor, pending)

    def _polls_its_work(self, actor: Actor) -> bool:
        """Return whether a thread is in a loop that asks a collective's handle whether it is complete."""
        repeats = (self._job.source(frame).repeats for frame in actor.thread.stack[:1])
        return any(each and each.kind == "collective" for each in repeats)

    def _by_call(self, actor: Actor, pending: list[Pending]) -> Wait | None:
        thread = actor.thread
        if (handle := thread.subject(Handle)) and handle.kind == "future":
            return self._on_future(actor, pending) if pending else None
        name, on_work = called(thread.stack), self._waits_on_work(actor)
        if name in c10d.P2P or (on_work and not pending):
            return self._transfer(actor, name if name in c10d.P2P else None)
        if name is None and not on_work and (thread.stack or not actor.is_main):
            return None
        if not pending or name == "monitored_barrier":
            return None if name is None else self._from_stack(actor, name)
        own = [pair for pair in pending if pair[1].thread == thread.ident]
        if own and c10d.C10D.on(thread.stack[:1]):
            return self._collective(actor, [min(own, key=lambda pair: (pair[1].age_s or 0, -pair[1].seq))])
        wait = self._collective(actor, pending)
        if on_work:  # which may be a transfer's
            wait.possible_releasers = [*wait.possible_releasers, self._members.anyone(WORLD)]
            if thread.syscall and thread.syscall.timed:
                wait.may_move_because = "its wait has a time-out"
        return wait

    def _on_future(self, actor: Actor, pending: list[Pending]) -> Wait:
        """Return a thread's wait on a torch future, which a pending collective or any sibling thread may complete."""
        wait = self._collective(actor, pending)
        self._members.releasers.fill(wait, actor, actor.process, WAKE)
        return wait

    def _waits_on_work(self, actor: Actor) -> bool:
        stack, handle = actor.thread.stack, actor.thread.subject(Handle)
        if waits_on_work(stack):
            return True
        if handle or actor.process.probe != "absent":
            return bool(handle and handle.kind == "work")
        return bool(stack) and ".wait()" in self._job.source(stack[0]).text and not library_top(stack)

    def _collective(self, actor: Actor, pending: list[Pending]) -> Wait:
        """Return a thread's wait for any one of these unfinished collectives, as it is not known which it awaits."""
        group, operation = pending[0]
        gates = [self._members.gate(key, each) for key, each in pending]
        wait = Blocked("collective", label(operation), gates, operation=operation, group=group)
        # In backward it may just as well be waiting for autograd's own thread.
        threads = self._job.actors(actor.process)
        wait.possible_releasers = [a for a in threads if a.thread.state == "R" and "autograd" in a.thread.name]
        if kernel_deadline_is_near(actor) or any(self._may_time_out(actor, each) for _, each in pending):
            wait.may_move_because = NEAR_DEADLINE
        elif any(self._members.is_one_sided(*pair) for pair in pending) and not self._links_are_idle:
            wait.may_move_because = EXCHANGING
        return wait

    def _may_time_out(self, actor: Actor, operation: Operation) -> bool:
        """Return whether the operation's time-out is near. A barrier can have its own, which the recorder omits."""
        if deadline_is_near(operation.timeout_s, operation.age_s):
            return True
        if operation.name != "barrier":
            return False
        if call := actor.thread.subject(Call):
            return call.timeout_s is not None and deadline_is_near(call.timeout_s, operation.age_s)
        caller = c10d.caller_of(operation.stack)
        return caller is not None and "timeout" in self._job.source(caller).text

    def _from_stack(self, actor: Actor, name: str) -> Wait | None:
        """Return the wait in collective `name`, known from the stack alone. None if the Flight Recorder covers it."""
        key = (actor.thread.subject(Call) or Call()).group or WORLD
        memberships = [each for each in actor.process.memberships if key in (WORLD, each.group)]
        blind = [each.group for each in memberships if not each.recorded]
        if memberships and not blind and name != "monitored_barrier":
            return None
        timeout_s, quiet_s = self._members.timeout_s(actor), self._job.evidence.quiet_s
        wait = self._collective(actor, [(key, Operation(0, name or "collective", timeout_s=timeout_s, age_s=quiet_s))])
        wait.note_guess(Guess.READ_FROM_STACK)
        if not name or not self._links_are_idle or not all(map(self._blocks, blind)):
            wait.may_move_because = EXCHANGING
        return wait

    def _blocks(self, key: str) -> bool:
        return bool((backend := self._members.backend(key)) and not backend.on_stream)

    def _transfer(self, actor: Actor, name: str | None) -> Wait:
        call, members = actor.thread.subject(Call) or Call(), self._members
        key = call.group or WORLD
        peers = members.group(key).ranks if call.peer is None else (call.peer,)
        few = len(peers) <= MOST_PEERS
        owners = [members.arrival(r) for r in peers if r != actor.process.rank] if few else [members.anyone(key)]
        what = transfer_label(name or "an isend or irecv", call.peer)
        wait = Blocked("p2p", what, owners, operation=Operation(0, name or "p2p", p2p=True), group=key)
        # Gloo's own wait is always timed. Without the kernel's deadline, only the source shows one of the user's.
        is_plain = any(".wait()" in self._job.source(top).text for top in actor.thread.stack[:1])
        may_be_timed = kernel_deadline_is_near(actor) or not (name or is_plain or actor.thread.time_left_s)
        if may_be_timed or deadline_is_near(members.timeout_s(actor), self._job.evidence.quiet_s):
            wait.may_move_because = NEAR_DEADLINE
        elif not self._links_are_idle or not self._blocks(key):
            wait.may_move_because = EXCHANGING
        return wait

    @cached_property
    def _links_are_idle(self) -> bool:
        """Whether no rank's Gloo sockets or threads move data, which is the only sign of a transfer in progress."""
        return all(self._is_silent(process) for process in self._job.ranks.values() if not process.exit)

    def _is_silent(self, process: Process) -> bool:
        network = (actor for actor in self._job.actors(process) if "gloo" in actor.thread.name)
        moved = any((self._job.earlier(each) or each).thread.io_bytes != each.thread.io_bytes for each in network)
        return not moved and not any(
            d.unsent and d.state == "established" for d in (process.descriptors or {}).values()
        )
