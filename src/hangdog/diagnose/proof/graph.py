"""Holds the wait-for graph, and the one rule that decides what can never move.

Start from every node that may move by itself, and spread that along the edges: any one releaser frees a wait, except
that a collective needs all its absent members. What is left can never move.

A `Wait` may move until a reader shows otherwise by making it `Blocked`, so a gap in the evidence loses a proof and
never makes one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ...model.collectives import Operation
from ...model.threads import SignalKind
from ..job import Actor
from .assumptions import Gap, Guess

Kind = Literal[
    "running",
    "sleep",
    "stopped",
    "lock",
    "semaphore",
    "signal",
    "join",
    "native",
    "gil",
    "child",
    "pipe",
    "socket",
    "file",
    "file-lock",
    "input",
    "loader",
    "task",
    "collective",
    "p2p",
    "rendezvous",
    "gpu",
    "unknown",
]
# Which thing of its kind, where that matters to a cause.
# Room to write in a pipe or a socket; a socket that accepts; a module's import lock.
Resource = SignalKind | Literal["room", "listener", "import"]


@dataclass(slots=True, eq=False)
class Wait:
    """What a thread is blocked on, and who could unblock it. Threads in one collective share one as a graph node."""

    kind: Kind
    what: str
    owners: Sequence["Node"] = ()  # whoever is expected to release it
    possible_releasers: Sequence["Node"] = ()  # whoever else could
    needs_all: bool = False  # of the owners
    may_move_because: str | None = "its wait is not understood"  # without anyone's help
    retries: bool = False  # it wakes now and then, only to wait again
    on_gpu: bool = False  # the thread spins rather than sleeps, and its reader has shown that it only waits
    guesses: Sequence[Guess] = ()
    gaps: Sequence[tuple[Gap, "Node | None"]] = ()
    resource: Resource | None = None
    operation: Operation | None = None
    group: str | None = None
    rank: int | None = None  # set on the node for "this rank joins in"

    def note_guess(self, guess: Guess) -> None:
        """Record that the analysis of this wait rests on an unverified assumption."""
        self.guesses = (*self.guesses, guess)

    def note_gap(self, gap: Gap, releaser: "Node | None" = None) -> None:
        """Record that data is missing, so `releaser` might end this wait. With no `releaser`, anything might."""
        self.gaps = (*self.gaps, (gap, releaser))


@dataclass(slots=True, eq=False)
class Blocked(Wait):
    """A thread's wait that cannot end by itself, and for which every thread that could end it has been listed."""

    may_move_because: str | None = None


Node = Actor | Wait


class Graph:
    """The wait-for graph that starts at the training threads. `stuck` holds the nodes that can never proceed."""

    def __init__(self, roots: Iterable[Actor], wait_of: Callable[[Actor], Wait]) -> None:
        self.wait_of = wait_of
        self.waits: dict[Node, Wait] = {}
        self.extend(self.waits, roots)
        self.stuck = never_moving(self.waits)

    def extend(self, waits: dict[Node, Wait], starts: Iterable[Node]) -> None:
        """Add to `waits` the graph nodes in `starts` and every node that they wait for, directly or not."""
        pending = list(starts)
        while pending:
            node = pending.pop()
            if node not in waits:
                wait = waits[node] = node if isinstance(node, Wait) else self.wait_of(node)
                pending += wait.owners
                pending += wait.possible_releasers

    def beyond(self, starts: Iterable[Node]) -> list[Node]:
        """Return the graph nodes in `starts` and every node that they wait for, directly or not."""
        found = dict.fromkeys(starts)
        pending = list(found)
        for node in pending:
            wait = self.waits[node]
            for target in (*wait.owners, *wait.possible_releasers):
                if target not in found:
                    found[target] = None
                    pending.append(target)
        return pending


def never_moving(waits: dict[Node, Wait], unseen: Mapping[Node, Collection[Node | None]] = {}) -> set[Node]:
    """Return the deadlocked nodes of a wait-for graph. `unseen` lists more that may wake a node; None is anything."""
    waiters: dict[Node | None, list[Node]] = defaultdict(list)  # whom each node would free by itself
    gates: dict[Node | None, list[Node]] = defaultdict(list)  # and whom it would bring one step nearer
    lacking: dict[Node, int] = {}
    moving: list[Node | None] = [None]
    for node, wait in waits.items():
        if wait.may_move_because or (wait.needs_all and not wait.owners):
            moving.append(node)
            continue
        owners = wait.owners
        if wait.needs_all:
            lacking[node] = len(owners := tuple(set(owners)))
        for owner in owners:
            (gates if wait.needs_all else waiters)[owner].append(node)
        for other in wait.possible_releasers:
            waiters[other].append(node)
    for node, releasers in unseen.items():
        for releaser in releasers:
            waiters[releaser].append(node)
    stuck = waits.keys() - moving
    for mover in moving:
        for gate in gates.get(mover, ()):
            lacking[gate] -= 1
        for waiter in (*waiters.get(mover, ()), *(gate for gate in gates.get(mover, ()) if not lacking[gate])):
            if waiter in stuck:
                stuck.remove(waiter)
                moving.append(waiter)
    return stuck
