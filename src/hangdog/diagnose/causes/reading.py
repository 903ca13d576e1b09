"""A path through the graph from a rank, and what a family of causes makes of its end."""

from dataclasses import dataclass

from ...model.report import Finding
from ..job import Actor, JobIndex
from ..names import thread_name
from ..proof.graph import Graph, Wait

# How much each kind of ending explains.
CERTAIN, STRONG, FAIR, WEAK, NOTHING = 100, 80, 55, 35, 0


@dataclass(frozen=True)
class Trail:
    job: JobIndex
    graph: Graph
    actors: tuple[Actor, ...]
    guesses: int  # edges on the way that lead to a possible releaser rather than to an owner

    @property
    def actor(self) -> Actor:
        return self.actors[-1]

    @property
    def wait(self) -> Wait:
        return self.graph.waits[self.actor]

    @property
    def stuck(self) -> bool:
        return self.actor in self.graph.stuck

    @property
    def who(self) -> str:
        return thread_name(self.job, self.actor)


@dataclass(frozen=True)
class Reading:
    weight: int
    finding: Finding
    missing: str | None = None  # who should have released the last wait, and is gone
    cycle: tuple[Actor, ...] = ()  # how the path goes on, until it meets itself
