"""Reads waits for other ranks to turn up: in `init_process_group`, in `new_group` and on the store."""

from ....libraries import c10d, library_top, once_per_stack
from ....model.base import Stack
from ....model.threads import Call, Handle
from ...job import Actor, JobIndex
from ..assumptions import Guess
from ..graph import Blocked, Wait
from ..releasers import COMMUNICATE, Releasers
from .members import deadline_is_near


def joining(actor: Actor) -> str | None:
    return _joining(actor.thread.stack)


@once_per_stack
def _joining(stack: Stack) -> str | None:
    inside = library_top(stack)
    if frame := c10d.JOINING.on(inside[::-1]):
        return "new_group" if "new_group" in frame.function else frame.function
    return "init_process_group" if c10d.RENDEZVOUS.on(inside) else None


def _members(actor: Actor) -> tuple[int, ...]:
    return next((each.members for each in actor.thread.subjects if isinstance(each, Call) and each.members), ())


def expected_ranks(job: JobIndex, actor: Actor) -> list[int]:
    return list(_members(actor) or range(actor.process.world_size or max(job.ranks, default=-1) + 1))


class RendezvousWaits:
    """Works out whom a thread in `init_process_group`, `new_group` or a store read is waiting for.

    Ranks in one call share a node of the wait-for graph, so that the graph grows in step with the job.
    """

    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self._job, self._releasers = job, releasers
        self._gates: dict[object, Wait] = {}

    def read(self, actor: Actor) -> Wait | None:
        job = self._job
        handle, call = actor.thread.subject(Handle), joining(actor)
        if handle and handle.kind == "store" and not call:
            if "store" not in self._gates:
                self._gates["store"] = Blocked(
                    "rendezvous", "any rank", [job.main(p) for p in job.ranks.values() if not p.exit]
                )
            return Wait(
                "rendezvous",
                "a key in the store",
                [self._gates["store"]],
                may_move_because="any client of the store could set it",
            )
        if not call:
            return None
        key = (call, _members(actor), actor.process.world_size)
        if key not in self._gates:
            self._gates[key] = self._latecomers(actor, call)
        gate = self._gates[key]
        wait = Blocked("rendezvous", call, [gate] if gate.owners else [], may_move_because=gate.may_move_because)
        timeout = next((s.timeout_s for s in actor.thread.subjects if isinstance(s, Call) and s.timeout_s), None)
        if not wait.may_move_because and deadline_is_near(timeout, job.evidence.quiet_s):
            wait.may_move_because = "its time-out is near, or not known"
        wait.note_guess(Guess.STORE_TIMEOUT)
        return wait

    def _latecomers(self, actor: Actor, call: str) -> Wait:
        job, expected = self._job, expected_ranks(self._job, actor)
        present = [job.main(process) for rank in expected if (process := job.ranks.get(rank)) and not process.exit]
        late = [main for main in present if joining(main) != call]
        if call == "init_process_group" or len(present) < len(expected) or not late:
            return Wait("rendezvous", call, late, may_move_because="a rank could still join")
        gate = Blocked("rendezvous", call, late)
        self._releasers.add(gate, (each for main in late for each in job.actors(main.process)[1:]), COMMUNICATE)
        return gate
