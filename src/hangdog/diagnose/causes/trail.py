"""Follows a rank's waits to the most telling place where they end.

Each place on the way is offered to the families below, and the best-supported reading wins. An edge to a
mere possible releaser counts against a reading, so that a heartbeat that happens to be running does not
take the blame from a producer that died.
"""

from collections import deque
from collections.abc import Iterator

from ...model.report import Finding, Link
from ..job import Actor, JobIndex
from ..names import distinct, place, sentence, thread_name
from ..proof.graph import Graph, Node
from . import cycles, exiting, gone, holdups, untraced
from .reading import Reading, Trail

GUESS_PENALTY = 12
MOST_PLACES = 400


def explain_rank(job: JobIndex, graph: Graph, root: Actor) -> tuple[int, Finding]:
    readings = [
        (reading.weight - trail.guesses * GUESS_PENALTY, trail, reading)
        for trail in _trails(job, graph, root)
        for family in (gone.read, untraced.read, cycles.read, holdups.read)
        if (reading := family(trail))
    ]
    weight, trail, reading = max(readings, key=lambda scored: scored[0])
    finding = exiting.reframe(trail, reading.finding)
    finding.chain = _links(trail, reading)
    on_the_way = (each for actor in reversed(trail.actors) for each in place(job, actor.thread.stack))
    finding.locations = distinct([*finding.locations, *on_the_way])
    if not finding.locations and trail.actor.thread.stack:
        finding.locations = [holdups.innermost(trail)]
    if root not in graph.stuck:
        finding.evidence += _what_could_wake(job, graph, trail, reading.cycle)
    return weight, finding


def _trails(job: JobIndex, graph: Graph, root: Actor) -> Iterator[Trail]:
    """The path with the fewest guesses to each thread that the root waits for."""
    queue: deque[tuple[Node, tuple[Actor, ...], int]] = deque([(root, (), 0)])
    seen: set[Node] = set()
    while queue and len(seen) < MOST_PLACES:
        node, path, guesses = queue.popleft()
        if node in seen or (root in graph.stuck and node not in graph.stuck):
            continue
        seen.add(node)
        if isinstance(node, Actor):
            path = (*path, node)
            yield Trail(job, graph, path, guesses)
        wait = graph.waits[node]
        queue.extendleft((owner, path, guesses) for owner in reversed(wait.owners))
        only = not wait.owners and len(wait.possible_releasers) == 1
        queue.extend((other, path, guesses + (not only)) for other in wait.possible_releasers)


def _links(trail: Trail, reading: Reading) -> list[Link]:
    actors = (*trail.actors, *reading.cycle)
    names = [thread_name(trail.job, actor) for actor in actors]
    waits = [trail.graph.waits[actor] for actor in actors]
    links = [Link(waiter, target, wait.what) for waiter, target, wait in zip(names, names[1:], waits, strict=False)]
    if reading.missing:
        return [*links, Link(names[-1], reading.missing, waits[-1].what, "dead-end")]
    if links:
        last = links.pop()
        links.append(
            Link(
                last.waiter,
                last.target,
                last.via,
                "cycle" if reading.cycle else "dead-end" if trail.stuck else "may-move",
            )
        )
    return links


def _what_could_wake(job: JobIndex, graph: Graph, trail: Trail, cycle: tuple[Actor, ...]) -> list[str]:
    path = (*trail.actors, *cycle)
    for actor in path:
        wait = graph.waits[actor]
        if wait.may_move_because and wait.kind not in ("running", "sleep", "unknown"):
            return [sentence(f"not proved, as {thread_name(job, actor)} could still move: {wait.may_move_because}")]
        releasers = (*wait.possible_releasers, *wait.owners) if actor in cycle else wait.possible_releasers
        movers = [n for n in releasers if isinstance(n, Actor) and n not in graph.stuck and n not in path]
        if movers:
            return [sentence(f"not proved, as {thread_name(job, movers[0])} is alive and could release it")]
    return []
