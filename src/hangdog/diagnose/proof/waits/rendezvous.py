"""Waits for other ranks to turn up: init_process_group, new_group and the store."""

from ....libraries import library_top, once_per_stack
from ....model.base import Stack
from ....model.threads import Call, Handle
from ...frames import C10D, find
from ...job import Actor, JobIndex
from ..graph import Wait
from ..releasers import subject
from .collectives import deadline_is_near

_JOINING = ("init_process_group", "new_group", "_new_group_with_tag")


def joining(actor: Actor) -> str | None:
    return _joining(actor.thread.stack)


@once_per_stack
def _joining(stack: Stack) -> str | None:
    inside = library_top(stack)
    if frame := find(inside[::-1], C10D, *_JOINING):
        return "new_group" if "new_group" in frame.function else frame.function
    return "init_process_group" if find(inside, "torch/distributed/rendezvous.py") else None


def _members(actor: Actor) -> tuple[int, ...]:
    return next((each.members for each in actor.thread.subjects if isinstance(each, Call) and each.members), ())


def expected_ranks(job: JobIndex, actor: Actor) -> list[int]:
    return list(_members(actor) or range(actor.process.world_size or max(job.ranks, default=-1) + 1))


class Reader:
    """Ranks in the same call share one node, so that the graph grows in step with the job."""

    def __init__(self) -> None:
        self._gates: dict[object, Wait] = {}

    def read(self, job: JobIndex, actor: Actor) -> Wait | None:
        handle, call = subject(actor.thread, Handle), joining(actor)
        if handle and handle.kind == "store" and not call:
            if "store" not in self._gates:
                self._gates["store"] = Wait(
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
            self._gates[key] = _latecomers(job, actor, call)
        gate = self._gates[key]
        wait = Wait("rendezvous", call, [gate] if gate.owners else [], may_move_because=gate.may_move_because)
        timeout = next((s.timeout_s for s in actor.thread.subjects if isinstance(s, Call) and s.timeout_s), None)
        if not wait.may_move_because and deadline_is_near(timeout, job.evidence.quiet_s):
            wait.may_move_because = "its time-out is near, or not known"
        return wait


def _latecomers(job: JobIndex, actor: Actor, call: str) -> Wait:
    expected = expected_ranks(job, actor)
    present = [job.main(process) for rank in expected if (process := job.ranks.get(rank)) and not process.exit]
    late = [main for main in present if joining(main) != call]
    if call == "init_process_group" or len(present) < len(expected) or not late:
        return Wait("rendezvous", call, late, may_move_because="a rank could still join")
    side = (each for main in late for each in job.active(main.process)[1:])
    return Wait(
        "rendezvous", call, late, [each for each in side if each.thread.reach and each.thread.reach.communicates]
    )
