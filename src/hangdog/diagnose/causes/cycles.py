"""Threads and processes that wait for each other."""

from ...libraries import is_users
from ..job import Actor
from ..names import at, location, place, thread_name
from ..proof.graph import Graph, Kind, Node
from .base import blame
from .reading import CERTAIN, FAIR, STRONG, WEAK, Reading, Trail

LONGEST_CYCLE = 64


def read(trail: Trail) -> Reading | None:
    job, graph = trail.job, trail.graph
    if trail.wait.kind in ("collective", "p2p", "loader"):
        return None
    onward = _way_back(graph, trail.actor, guessing=False)
    firm = bool(onward)
    onward = onward or (_way_back(graph, trail.actor, guessing=True) if trail.stuck else ())
    if not onward:
        return None
    members = [trail.actor, *onward[:-1]]
    waits = [graph.waits[member] for member in members]
    kinds = {wait.kind for wait in waits}
    if not trail.stuck and not kinds & {"lock", "file-lock"}:
        return None
    evidence = [
        f"{thread_name(job, m)} waits for {w.what}{at(m.thread.stack)}" for m, w in zip(members, waits, strict=True)
    ]
    stacks = [stack for member in members for stack in (*member.thread.tasks, member.thread.stack)]
    locations = [each for stack in stacks for each in place(job, stack)]
    holds = (hold.frame for member in members for hold in member.thread.holds if is_users(hold.frame.file))
    locations += [location(job, frame, "holds a lock here") for frame in holds]
    locations += [each for m in members[1:] for each in place(job, m.thread.origin or m.process.origin, "started here")]
    processes = list({id(member.process): member.process for member in members}.values())
    full = next(
        (
            member
            for member, wait in zip(members, waits, strict=True)
            if wait.what.startswith("room ") and wait.kind != "signal"
        ),
        None,
    )
    if full and not kinds & {"lock", "file-lock"}:
        summary = f"{thread_name(job, full)} is blocked writing to a full pipe, whose reader is waiting for it"
        fix = (
            "read what the other side writes before you wait for it: empty a queue before `join()`, use "
            "`communicate()`, or send output that nobody reads to a file or `DEVNULL`."
        )
        return Reading(
            STRONG - 5 if firm else FAIR,
            blame(job, "blocked-io", summary, processes, locations, evidence, fix),
            cycle=onward,
        )
    if len(members) == 1:
        summary = f"{trail.who} waits for {trail.wait.what}, which it holds itself"
        fix = "release the lock before the inner call, or make it an `RLock`."
    else:
        names = [thread_name(job, member) for member in members]
        summary = f"{', '.join(names[:-1])} and {names[-1]} wait for each other"
        fix = _fix(kinds)
    weight = (CERTAIN if kinds & {"lock", "file-lock"} else FAIR + 5) if firm else WEAK + 10
    return Reading(weight, blame(job, "lock-cycle", summary, processes, locations, evidence, fix), cycle=onward)


def _fix(kinds: set[Kind]) -> str:
    if kinds & {"collective", "p2p"}:
        return "release the lock before the collective: the other ranks need it in order to get there."
    if kinds <= {"lock", "file-lock"}:
        return "take these locks in one order everywhere, or release the first before taking the second."
    if kinds & {"lock", "file-lock"}:
        return "do not hold the lock while waiting for a thread or process that needs it."
    return "break the circle: one side must send, finish or make room before it waits for the other."


def _way_back(graph: Graph, start: Actor, guessing: bool) -> tuple[Actor, ...]:
    """The shortest way from a thread round to itself, ending with that thread."""
    paths: list[tuple[Node, tuple[Actor, ...]]] = [(start, ())]
    seen: set[Node] = set()
    for node, path in paths:
        wait = graph.waits[node]
        for target in (*wait.owners, *wait.possible_releasers) if guessing else wait.owners:
            if target is start:
                return (*path, start)
            if target not in seen and len(seen) < LONGEST_CYCLE:
                seen.add(target)
                paths.append((target, (*path, target) if isinstance(target, Actor) else path))
    return ()
