"""Turns a function that looks at one thread on a rank's chain of waits into a rule.

Every place on the chain is offered to it. An edge to a mere possible releaser counts against a place, so that a
heartbeat that happens to be running does not take the blame from the thread that is waited for.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ...libraries import cpython, is_users
from ...model.report import Finding, Link
from ..job import Actor
from ..release_sites import skipping_branches
from ..wording import inside
from ..wording.names import at, distinct, doing, location, place, sentence, thread_name
from .base import Candidate, Tier
from .context import RuleContext, WaitPath

MOST_SKIPPING_BRANCHES = 2
MOST_DESCRIBED = 2  # threads of a cycle
_FOR_WANT_OF_A_CALL = ("exit-blocked", "producer-gone")


@dataclass(frozen=True)
class PathEnd:
    """A diagnosis of the last thread in a chain of waits, with the cycle or missing thread that ends the chain."""

    tier: Tier
    finding: Finding
    missing: str | None = None  # who should have released its wait, if that is known
    cycle: tuple[Actor, ...] = ()  # how the path goes on, until it meets itself
    explains: tuple[Hashable, ...] = ()
    fate: str = "is gone"  # of the one that is missing


class PathRule:
    """A decorator that runs a check on each thread that a rank waits for, and yields each rank's best finding."""

    def __init__(self, read: Callable[[WaitPath], PathEnd | None]) -> None:
        self.read = read

    def __call__(self, context: RuleContext) -> Iterator[Candidate]:
        for paths in context.paths.values():
            if ends := [(path, end) for path in paths if (end := self.read(path))]:
                yield candidate_at(*min(ends, key=_order))


def only_serves(path: WaitPath, actor: Actor) -> bool:
    """Return whether a thread is an idle server or pool thread that waits for requests. It is never to blame."""
    stack, wait = cpython.since_its_start(actor.thread.stack), path.context.graph.waits[actor]
    if actor is path.actors[0] or wait.resource in ("room", "import"):
        return False
    if wait.resource == "listener" or cpython.SERVER_LOOP.on(stack[:2]) or cpython.ACCEPT.on(stack[:1]):
        return True
    awaits_a_request = wait.kind in ("socket", "pipe", "signal", "native", "unknown", "sleep")
    serves = cpython.MANAGER_SERVER.on(stack) or (stack and not actor.is_main and cpython.is_only_standard(stack))
    return bool(awaits_a_request and serves and not actor.thread.tasks)


def _order(found: tuple[WaitPath, PathEnd]) -> tuple[Tier, int, bool]:
    """Return a key that sorts findings by strength of evidence. Among the weakest, a chain's last thread wins."""
    path, end = found
    return end.tier, path.guesses, end.tier is Tier.POSITION and bool(path.wait.owners)


def candidate_at(path: WaitPath, end: PathEnd) -> Candidate:
    """Wrap a finding about a blocked thread for ranking, adding the chain of waits to it and the lines on the way."""
    job, finding, root = path.job, end.finding, path.actors[0]
    finding.chain = [*_links(path, end), *finding.chain]
    stacks = (cpython.since_its_start(actor.thread.stack) for actor in reversed(path.actors))
    on_the_way = (each for stack in stacks for each in place(job, stack))
    stranded = (path.actor, *end.cycle) if end.missing or end.cycle or finding.cause in _FOR_WANT_OF_A_CALL else ()
    skips = distinct(line for each in stranded for line in skipping_branches(job, each, path.context.graph.waits[each]))
    finding.locations[1:1] = skips[:MOST_SKIPPING_BRANCHES]
    finding.locations = distinct([*finding.locations, *on_the_way]) or [location(job, f) for f in path.stack[:1]]
    _add_inside(path, end)
    if root not in path.context.graph.stuck and job.evidence.has_kernel_state:  # A log can prove nothing anyway.
        finding.evidence += _what_could_wake(path, end.cycle)
    return Candidate(end.tier, finding, root, end.explains, path.guesses)


def _add_inside(path: WaitPath, end: PathEnd) -> None:
    """Add to a finding what is inside the calls at the end of its chain, and where a library's thread there began."""
    job, finding, told = path.job, end.finding, []
    for actor in dict.fromkeys((path.actor, *end.cycle[:MOST_DESCRIBED])):
        name, wait = thread_name(job, actor), path.context.graph.waits[actor]
        if wait.kind in ("collective", "p2p", "rendezvous", "loader", "task", "stopped"):
            continue
        call = inside.call(actor)
        told += [
            each for each in inside.facts(job, actor, name) if not (call and call in each and call in finding.summary)
        ]
        origin = actor.process.origin if actor.is_main else actor.thread.origin
        if actor is not path.actors[0] and at(origin):
            finding.locations = distinct([*finding.locations, *place(job, origin, f"{name} was started here")])
            if not any(is_users(frame.file) for frame in cpython.since_its_start(actor.thread.stack)):
                told.append(f"{name}, which was started{at(origin)}, {doing(wait)}")
    finding.evidence += [line for line in map(sentence, told) if line not in finding.evidence]


def _links(path: WaitPath, end: PathEnd) -> list[Link]:
    on_the_way = [each for each in path.actors[:-1] if each is path.actors[0] or not _only_relays(path, each)]
    actors = (*on_the_way, path.actor, *end.cycle)
    names = [thread_name(path.job, actor) for actor in actors] + ([end.missing] if end.missing else [])
    whats = (path.context.graph.waits[actor].what for actor in actors)
    links = [Link(*each) for each in zip(names, names[1:], whats, strict=False)]
    if links:
        ending = "cycle" if end.cycle else "dead-end" if end.missing or path.stuck else "may-move"
        links[-1] = replace(links[-1], end=ending, fate=end.fate if end.missing else "")
    return links


def _only_relays(path: WaitPath, actor: Actor) -> bool:
    """Return whether a thread is a library's idle one, which is in a chain of waits only since it shares a pipe."""
    stack = cpython.since_its_start(actor.thread.stack)
    is_idle = path.context.graph.waits[actor].kind in ("pipe", "socket") and actor.process.rank is None
    return bool(stack) and is_idle and not any(is_users(frame.file) for frame in stack)


def _what_could_wake(path: WaitPath, cycle: tuple[Actor, ...]) -> list[str]:
    job, graph, actors = path.job, path.context.graph, (*path.actors, *cycle)
    if path.wait.kind in ("stopped", "input", "file"):
        return []  # that it could go on is plain from the cause
    for actor in actors:
        wait = graph.waits[actor]
        if wait.may_move_because and wait.kind not in ("running", "sleep", "unknown"):
            return [sentence(f"not proved, as {thread_name(job, actor)} could still move: {wait.may_move_because}")]
        releasers = (*wait.possible_releasers, *wait.owners) if actor in cycle else wait.possible_releasers
        movers = [n for n in releasers if isinstance(n, Actor) and n not in graph.stuck and n not in actors]
        if movers:
            return [sentence(f"not proved, as {thread_name(job, movers[0])} is alive and could release it")]
    return []
