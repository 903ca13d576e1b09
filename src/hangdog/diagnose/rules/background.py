"""Finds a rank that waits for its own background thread, which is in a collective that no other rank issued."""

from ...libraries import lone_call_fix, users
from ...model.ranks import name_ranks
from ..job import Actor
from ..proof.graph import Wait
from ..wording.names import at, place, thread_name
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule

_FIX = (
    "start this work on every rank, at the same step: it communicates, though it runs in the background. If one rank "
    "should do it alone, give it a group that has only that rank."
)


@PathRule
def lone_collective(path: WaitPath) -> PathEnd | None:
    job, graph, actor = path.job, path.context.graph, path.actor
    if not _is_in_the_background(path) or not (absent := _absent(path)):
        return None
    behind = (each for paths in path.context.paths.values() for each in reversed(paths) if _is_in_the_background(each))
    in_a_call = {each.process.rank: each for each in (*(each.actor for each in behind), *path.context.waiting)}
    if not absent <= in_a_call.keys():
        return None  # whatever holds up those ranks is the cause
    other = in_a_call[min(absent)]
    began = (*users(path.stack), *users(actor.thread.origin))
    guarded = any(job.source(frame).rank_condition for frame in began)
    group = job.now.groups.get(path.wait.group or "")
    skipped = not guarded and group is not None and 2 * len(absent) < len(group.ranks)
    summary = (
        f"rank {actor.process.rank} waits for {path.wait.what}, which it began in the background{at(began)} "
        f"and {name_ranks(absent)} never did"
    )
    evidence = [
        f"the call was made by {thread_name(job, actor)}",
        f"rank {other.process.rank} went on, and is in {graph.waits[other].what}{at(other.thread.stack)}",
        "the work is started under a condition on the rank" if guarded else None,
    ]
    locations = place(job, path.stack) + place(job, actor.thread.origin, "started here")
    locations += place(job, other.thread.stack, f"rank {other.process.rank} is here") if not other.is_main else []
    culprits = [job.ranks[rank] for rank in sorted(absent)] if skipped else [actor.process]
    found = blame(job, "collective-mismatch", summary, culprits, locations, evidence, lone_call_fix(path.stack) or _FIX)
    return PathEnd(Tier.DEAD_END, found, cycle=(other, path.actors[0]) if path.stuck else ())


def _is_in_the_background(path: WaitPath) -> bool:
    """Return whether a rank's main thread waits for a background thread of its own that is in a collective."""
    *waiters, last = path.actors
    awaits_result = all(
        each.process is last.process and path.context.graph.waits[each].kind in ("signal", "join", "sleep")
        for each in waiters
    )
    return bool(waiters) and awaits_result and last.role is None and path.wait.kind in ("collective", "p2p")


def _absent(path: WaitPath) -> set[int]:
    """Return the ranks that are missing from the collective in which the last thread of a chain of waits is blocked."""
    near = [node for node in path.wait.owners if not isinstance(node, Actor)]
    arrivals = (*near, *(node for gate in near if gate.rank is None for node in gate.owners))
    return {node.rank for node in arrivals if isinstance(node, Wait) and node.rank is not None}
