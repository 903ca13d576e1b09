"""Makes a rule of a function that looks at one place on a rank's chain of waits.

Every place on the chain is offered to it. An edge to a mere possible releaser counts against a place, so that a
heartbeat that happens to be running does not take the blame from the thread that is waited for.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from ...model.report import Finding, Link
from ..job import Actor
from ..names import distinct, location, place, sentence, thread_name
from .base import Candidate, Tier
from .scene import Scene, WaitPath


@dataclass(frozen=True)
class PathEnd:
    """What the last thread of a path is taken to be."""

    tier: Tier
    finding: Finding
    missing: str | None = None  # who should have released its wait, and is gone
    cycle: tuple[Actor, ...] = ()  # how the path goes on, until it meets itself
    explains: tuple[Hashable, ...] = ()


class PathRule:
    """A decorator. The rule offers one candidate for each root: the best place on its paths."""

    def __init__(self, read: Callable[[WaitPath], PathEnd | None]) -> None:
        self.read = read

    def __call__(self, scene: Scene) -> Iterator[Candidate]:
        for paths in scene.paths.values():
            if ends := [(path, end) for path in paths if (end := self.read(path))]:
                yield candidate_at(*min(ends, key=_order))


def _order(found: tuple[WaitPath, PathEnd]) -> tuple[Tier, int, bool]:
    """Among mere positions, the most telling is one where the chain goes no further."""
    path, end = found
    return end.tier, path.guesses, end.tier is Tier.POSITION and bool(path.wait.owners)


def candidate_at(path: WaitPath, end: PathEnd) -> Candidate:
    """The candidate for a path's root, with the chain that leads to this end and the lines on the way."""
    job, finding, root = path.job, end.finding, path.actors[0]
    finding.chain = _links(path, end)
    on_the_way = (each for actor in reversed(path.actors) for each in place(job, actor.thread.stack))
    finding.locations = distinct([*finding.locations, *on_the_way]) or [location(job, f) for f in path.stack[:1]]
    if root not in path.scene.graph.stuck:
        finding.evidence += _what_could_wake(path, end.cycle)
    return Candidate(end.tier, finding, root, end.explains, path.guesses)


def _links(path: WaitPath, end: PathEnd) -> list[Link]:
    actors = (*path.actors, *end.cycle)
    names = [thread_name(path.job, actor) for actor in actors] + ([end.missing] if end.missing else [])
    whats = (path.scene.graph.waits[actor].what for actor in actors)
    links = [Link(*each) for each in zip(names, names[1:], whats, strict=False)]
    if links:
        last, dead = links.pop(), end.missing or path.stuck
        links.append(
            Link(last.waiter, last.target, last.via, "cycle" if end.cycle else "dead-end" if dead else "may-move")
        )
    return links


def _what_could_wake(path: WaitPath, cycle: tuple[Actor, ...]) -> list[str]:
    job, graph, actors = path.job, path.scene.graph, (*path.actors, *cycle)
    for actor in actors:
        wait = graph.waits[actor]
        if wait.may_move_because and wait.kind not in ("running", "sleep", "unknown"):
            return [sentence(f"not proved, as {thread_name(job, actor)} could still move: {wait.may_move_because}")]
        releasers = (*wait.possible_releasers, *wait.owners) if actor in cycle else wait.possible_releasers
        movers = [n for n in releasers if isinstance(n, Actor) and n not in graph.stuck and n not in actors]
        if movers:
            return [sentence(f"not proved, as {thread_name(job, movers[0])} is alive and could release it")]
    return []
