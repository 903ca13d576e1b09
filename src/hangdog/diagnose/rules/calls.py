"""Groups the ranks by the collective call that they wait in."""

from dataclasses import dataclass
from functools import cached_property

from ... import libraries
from ...libraries import c10d, torch_core, users
from ...model.base import Frame, Stack
from ...model.processes import Process
from ..job import Actor, JobIndex
from ..proof.graph import Graph, Wait
from ..wording.names import ranks_name

MOST_CALLS_SHOWN = 4


@dataclass(eq=False)
class RanksAtCall:
    """A group of ranks that wait in the same collective call at the same line."""

    wait: Wait
    stack: Stack
    roots: list[Actor]
    lead: int = 0  # in collectives, over other members that wait at the same place

    @cached_property
    def processes(self) -> list[Process]:
        return [root.process for root in self.roots]

    @cached_property
    def count(self) -> int:
        return sum(len(root.process.ranks) or 1 for root in self.roots)

    @cached_property
    def who(self) -> str:
        return ranks_name(self.processes)

    @property
    def name(self) -> str:
        """Return the call that these ranks wait in, such as `all_reduce #97`. A send or receive may omit its peer."""
        operation = self.wait.operation
        if self.wait.kind == "p2p" and len(self.roots) > 1 and operation and operation.name != "p2p":
            return operation.name.partition(" ")[0]
        return self.wait.what

    @property
    def what(self) -> str:
        call = libraries.call_on(self.stack)
        if call:
            return f"{self.name} (from {call.name})"
        by_a_hook = not self.in_backward and torch_core.AUTOGRAD_ENGINE.on(self.stack)
        return f"{self.name} (from the backward pass)" if by_a_hook else self.name

    @property
    def in_backward(self) -> bool:
        return torch_core.BACKWARD.on(self.stack[:4]) is not None


def call_site(root: Actor, wait: Wait) -> Stack:
    """Return the stack that issued a rank's pending call. For asynchronous work, the thread has gone on since."""
    recorded = wait.operation.stack if wait.operation else ()
    return recorded if recorded and users(recorded) else root.thread.stack or recorded


def by_call(graph: Graph, roots: list[Actor]) -> list[RanksAtCall]:
    """Group waiting ranks by the collective and stack that they wait in, smallest group first, then by rank."""
    groups: dict[object, RanksAtCall] = {}
    for root in roots:
        wait = graph.waits[root]
        stack, op = call_site(root, wait), wait.operation
        key = ((op.name, op.sizes if op.name in c10d.SAME_SIZE else "") if op else wait.what, stack)
        if (group := groups.get(key)) is None:
            group = groups[key] = RanksAtCall(wait, stack, [])
        group.roots.append(root)
    calls = [each for group in groups.values() for each in _by_lead(graph, group)]
    return sorted(calls, key=lambda each: (each.count, min(p.rank or 0 for p in each.processes)))


def _by_lead(graph: Graph, call: RanksAtCall) -> list[RanksAtCall]:
    """Split ranks that wait on one line by their collective's sequence number, which extra NCCL calls make differ."""
    waits = [graph.waits[root] for root in call.roots]
    if call.wait.kind != "collective" or not users(call.stack):
        return [call]
    numbers = [(wait.group, (wait.operation and wait.operation.seq) or 0) for wait in waits]
    lowest = dict(sorted(numbers, key=lambda pair: -pair[1]))
    parts: dict[int, RanksAtCall] = {}
    for root, wait, (group, number) in zip(call.roots, waits, numbers, strict=True):
        lead = number - lowest[group] if lowest[group] else 0
        parts.setdefault(lead, RanksAtCall(wait, call.stack, [], lead)).roots.append(root)
    return list(parts.values())


def rank_condition(job: JobIndex, stack: Stack) -> Frame | None:
    """Return the line of the innermost condition like `if rank == 0` that a stack runs under, or None."""
    for frame in users(stack):
        if line := job.source(frame).rank_condition:
            return Frame(frame.file, line, frame.function)
    return None


def under_rank_conditions(job: JobIndex, calls: list[RanksAtCall]) -> dict[RanksAtCall, Frame]:
    """Map each collective call made under a condition like `if rank == 0` to that line, unless all calls are.

    Conditions in frames that all the calls share are ignored.
    """
    shared = set.intersection(*(set(users(each.stack)) for each in calls[:MOST_CALLS_SHOWN]))
    own = ((each, tuple(frame for frame in each.stack if frame not in shared)) for each in calls)
    found = {each: condition for each, stack in own if (condition := rank_condition(job, stack))}
    return found if len(found) < len(calls) else {}
