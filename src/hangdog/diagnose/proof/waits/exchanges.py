"""Reads waits in collectives that are not torch's: MPI's, which the probe numbers, and JAX's, seen on a stack.

A rank spins while it waits in MPI, and no transfer can be seen. So a wait there is ruled stuck only by a member that
has not begun the call. A wait in JAX never is: its calls are queued, and have deadlines of their own.
"""

from ....libraries import jax, library_top, mpi
from ....model.collectives import Exchange, Operation
from ....model.processes import Process
from ...job import Actor, JobIndex
from ..assumptions import Guess
from ..graph import Blocked, Wait
from ..releasers import COMMUNICATE, WAKE, Releasers
from .members import label, transfer_label

UNSEEN_DATA = "ranks may still be exchanging data"


class ExchangeWaits:
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self._job, self._releasers = job, releasers
        self._arrivals: dict[int, Wait] = {}
        self._gates: dict[object, Wait] = {}

    def read(self, actor: Actor) -> Wait | None:
        process = actor.process
        if process.rank is None:
            return None
        if call := _call_of(actor):
            return self._in_collective(actor, call) if call.seq else self._in_transfer(process, call)
        name = self._jax_call(actor)
        return self._in_jax(process, name) if name else None

    def _in_transfer(self, process: Process, call: Exchange) -> Wait:
        peers = self._members(process, call) if call.peer is None else (call.peer,)
        name = "send" if call.name.lower().endswith("send") else "recv"
        owners = [self._arrival(rank) for rank in peers if rank != process.rank]
        operation = Operation(0, name, p2p=True)
        return Wait("p2p", transfer_label(name, call.peer), owners, may_move_because=UNSEEN_DATA, operation=operation)

    def _in_collective(self, actor: Actor, call: Exchange) -> Wait:
        operation, key = Operation(call.seq, call.name), (call.group, call.seq, call.name.lower())
        if key not in self._gates:
            self._gates[key] = self._gate(actor.process, call, operation)
        wait = Blocked("collective", label(operation), [self._gates[key]], operation=operation, on_gpu=True)
        wait.group = f"mpi/{call.group}"
        wait.note_guess(Guess.IN_MPI)
        earlier = self._job.earlier(actor)
        if earlier and _call_of(earlier) != call:
            wait.may_move_because = "it has moved since the look before"
        return wait

    def _gate(self, process: Process, call: Exchange, operation: Operation) -> Wait:
        """Return the wait-for graph node for an MPI collective, which waits for the ranks that have not joined it."""
        members = {rank: self._job.ranks.get(rank) for rank in self._members(process, call)}
        elsewhere = [rank for rank, each in members.items() if each and _is_in_another(each, call)]
        absent = [rank for rank, each in members.items() if each is None or each.exit or _is_behind(each, call)]
        gate = Blocked("collective", label(operation), list(map(self._arrival, elsewhere + absent)), needs_all=True)
        if not (elsewhere or mpi.needs_everyone(call.name)):
            gate.may_move_because = UNSEEN_DATA
        return gate

    def _jax_call(self, actor: Actor) -> str | None:
        thread, process = actor.thread, actor.process
        if jax.MODULE not in process.frameworks or process.joined or not (actor.is_main and thread.stack):
            return None
        if thread.subjects or thread.syscall is None or thread.syscall.kind != "futex" or thread.syscall.shared:
            return None
        return jax.collective_on(library_top(thread.stack), self._job.source(thread.stack[0]).text)

    def _in_jax(self, process: Process, name: str) -> Wait:
        if name not in self._gates:
            present = {rank for rank, each in self._job.ranks.items() if self._jax_call(self._job.main(each)) == name}
            absent = [self._arrival(rank) for rank in range(process.world_size or 0) if rank not in present]
            self._gates[name] = Wait("collective", name, absent, needs_all=True)
        why = "what JAX has queued, and its deadlines, are not seen"
        return Wait("collective", name, [self._gates[name]], may_move_because=why, operation=Operation(0, name))

    def _members(self, process: Process, call: Exchange) -> tuple[int, ...]:
        return call.ranks or tuple(range(process.world_size or 0))

    def _arrival(self, rank: int) -> Wait:
        """Return the wait-for graph node for this rank's next MPI or JAX call, which any of its threads may make."""
        if rank not in self._arrivals:
            process = self._job.ranks.get(rank)
            arrival = self._arrivals[rank] = Blocked("collective", f"rank {rank}", rank=rank)
            if process is None or self._job.ranks_are_ambiguous:
                arrival.may_move_because = "it was not seen, or several processes claim its rank"
            elif not process.exit:
                main, *side = self._job.actors(process)
                arrival.owners = [main]
                self._releasers.add(arrival, (each for each in side if each.thread.native), COMMUNICATE)
                self._releasers.add(arrival, (each for each in side if not each.thread.native), WAKE)
        return self._arrivals[rank]


def _call_of(actor: Actor) -> Exchange | None:
    calls = actor.process.exchanges.calls if actor.process.exchanges else ()
    return next((each for each in calls if each.thread == actor.thread.ident), None)


def _is_behind(process: Process, call: Exchange) -> bool:
    """Return whether a rank is seen not to have begun this MPI collective yet."""
    return process.exchanges is not None and process.exchanges.begun.get(call.group, 0) < call.seq


def _is_in_another(process: Process, call: Exchange) -> bool:
    """Return whether a rank is in a different kind of MPI collective under the same sequence number."""
    same_place = (each for each in (process.exchanges.calls if process.exchanges else ()) if each.group == call.group)
    return any(each.seq == call.seq and each.name.lower() != call.name.lower() for each in same_place)
