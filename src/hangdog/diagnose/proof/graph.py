"""The wait-for graph, and the one rule that decides what can never move.

Start from every node that may move by itself, and spread that along the edges: any one releaser frees a
wait, except that a collective needs all its absent members. What is left can never move. Anything that is
not understood may move, so a gap in the evidence can only lose a proof, never make one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...model.collectives import Operation
from ...model.threads import SignalKind
from ..job import Actor

Kind = Literal[
    "running",
    "sleep",
    "stopped",
    "lock",
    "semaphore",
    "signal",
    "join",
    "native",
    "child",
    "pipe",
    "socket",
    "file",
    "file-lock",
    "input",
    "loader",
    "collective",
    "p2p",
    "rendezvous",
    "gpu",
    "unknown",
]
# Which thing of its kind, where that matters to a cause.
Resource = SignalKind | Literal["room", "listener"]  # room to write in a pipe or a socket; a socket that accepts


@dataclass(slots=True, eq=False)
class Wait:
    """What a thread waits for. It is a node too where many threads share one wait, as in a collective."""

    kind: Kind
    what: str
    owners: Sequence["Node"] = ()  # whoever is expected to release it
    possible_releasers: Sequence["Node"] = ()  # whoever else could
    needs_all: bool = False  # of the owners
    may_move_because: str | None = None  # why it may move without anyone's help
    retries: bool = False  # it wakes now and then, only to wait again
    on_gpu: bool = False  # the thread spins rather than sleeps, and its reader has shown that it only waits
    assumption: str | None = None  # what a proof through this wait takes for granted
    resource: Resource | None = None
    operation: Operation | None = None
    group: str | None = None
    rank: int | None = None  # set on the node for "this rank joins in"


Node = Actor | Wait


class Graph:
    """Everything that the roots wait for, directly or not."""

    def __init__(self, roots: Iterable[Actor], wait_of: Callable[[Actor], Wait]) -> None:
        self.waits: dict[Node, Wait] = {}
        pending: list[Node] = list(roots)
        while pending:
            node = pending.pop()
            if node not in self.waits:
                wait = self.waits[node] = node if isinstance(node, Wait) else wait_of(node)
                pending += (*wait.owners, *wait.possible_releasers)
        self.stuck = never_moving(self.waits)

    def beyond(self, starts: Iterable[Node]) -> list[Node]:
        """The starts and all that they wait for."""
        found = dict.fromkeys(starts)
        pending = list(found)
        for node in pending:
            wait = self.waits[node]
            for target in (*wait.owners, *wait.possible_releasers):
                if target not in found:
                    found[target] = None
                    pending.append(target)
        return pending


def never_moving(waits: dict[Node, Wait]) -> set[Node]:
    waiters: dict[Node, list[tuple[Node, bool]]] = defaultdict(list)
    lacking = {}
    for node, wait in waits.items():
        owners = set(wait.owners)
        lacking[node] = len(owners) if wait.needs_all else 1
        for owner in owners:
            waiters[owner].append((node, False))
        for other in wait.possible_releasers:
            waiters[other].append((node, True))
    moving = [node for node, wait in waits.items() if wait.may_move_because or not lacking[node]]
    stuck = waits.keys() - moving
    for mover in moving:
        for waiter, suffices in waiters.get(mover, ()):
            lacking[waiter] -= 1
            if waiter in stuck and (suffices or lacking[waiter] <= 0):
                stuck.remove(waiter)
                moving.append(waiter)
    return stuck
