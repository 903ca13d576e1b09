"""Grades a graph in which a training thread is stuck: hung, likely hung, or neither.

The graph's own `stuck` passes over gaps in the evidence, which suits the search for a cause. A verdict must not, so
the spread is run again with those gaps counted as able to move. If a training thread is still stuck, and no part of
the job could end or replace it, the hang is likely. It is proved only if `still_world` then finds nothing that moves.

Whoever can end one process can end the hang of any other, since the launcher or a parent then ends or replaces the
rest. So that is judged for the job as a whole, and not for each wait.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ...libraries.base import Role
from ...libraries.torch_data import is_loader_worker
from ...model.processes import Process
from ...model.threads import Results
from ..job import Actor, JobIndex
from .assumptions import Gap
from .graph import Graph, Node, never_moving
from .releasers import INTERRUPT, Could, Releasers
from .still_world import Obstacle, obstacles


@dataclass
class Proof:
    """The result of trying to prove a hang: `hung`, `likely hung` or neither, and what stood in the way."""

    grade: Literal["hung", "likely hung"] | None = None
    obstacles: list[Obstacle] = field(default_factory=list)  # why a likely hang is not proved
    watchdog: Actor | None = None  # a thread that may yet end or replace the stuck part
    watchdog_is_known: bool = False  # it is seen to be able to, as opposed to not seen to be unable to
    gap: Gap | None = None  # what would have had to be seen


def prove(job: JobIndex, graph: Graph, two_looks: bool) -> Proof:
    """Decide whether the job is hung, likely hung or neither. With `two_looks` off, assume a second snapshot agrees."""
    roots = [root for root in job.roots if root in graph.stuck]
    if not roots:
        return Proof()
    if alarmed := next((each for each in job.now.processes if each.alarm and not each.exit), None):
        return Proof(watchdog=job.main(alarmed), watchdog_is_known=True)
    if len({bool(process.node) for process in job.now.processes}) > 1:
        return Proof(gap=Gap.NODE)
    watchdogs = _watchdogs(job, graph, roots, two_looks)
    stuck = likely_stuck(graph, two_looks, watchdogs)
    if active := [each for each in watchdogs if each not in stuck]:
        known = next((each for each in active if watchdogs[each] is Could.YES), None)
        return Proof(watchdog=known or active[0], watchdog_is_known=known is not None)
    if stuck.isdisjoint(roots):
        return Proof(gap=next((gap for node in graph.beyond(roots) for gap, _ in graph.waits[node].gaps), None))
    found = list(obstacles(job, two_looks))
    return Proof("likely hung" if found else "hung", found)


def likely_stuck(graph: Graph, two_looks: bool, also: Iterable[Actor] = ()) -> set[Node]:
    """Return the graph's nodes that stay deadlocked even if all unobserved threads run. `also` adds threads to it."""
    waits, done = dict(graph.waits), 0
    unseen: dict[Node, list[Node | None]] = defaultdict(list)
    graph.extend(waits, also)
    while fresh := list(waits.items())[done:]:
        done = len(waits)
        for node, wait in fresh:
            for gap, releaser in wait.gaps:
                if two_looks or gap is not Gap.NOT_SEARCHED:
                    unseen[node].append(releaser)
                    graph.extend(waits, filter(None, [releaser]))
    return never_moving(waits, unseen) if unseen or len(waits) > len(graph.waits) else graph.stuck


def _watchdogs(job: JobIndex, graph: Graph, roots: list[Actor], two_looks: bool) -> dict[Actor, Could]:
    """Return the threads that could kill or restart a hung process if they run, each with how sure that is."""
    own = {id(root.process) for root in job.roots}
    awaited = (node.process for node in graph.beyond(roots) if isinstance(node, Actor))
    helpers = {id(each): each for each in awaited if id(each) not in own and each.rank is None}
    ruled_out = (Could.NO,) if two_looks else (Could.NO, Could.NOT_SEARCHED)
    found = {}
    for actor, answer in who_could_interrupt(job, Releasers(job, two_looks)):
        if answer not in ruled_out:
            found[actor] = answer
        elif helpers and _could_end_a_helper(actor, helpers):
            found[actor] = Could.UNKNOWN
    return found


def who_could_interrupt(job: JobIndex, releasers: Releasers) -> Iterator[tuple[Actor, Could]]:
    """Yield every thread of the job, with whether it could end or replace a stuck process."""
    parents = {id(parent): parent for root in job.roots if (parent := job.parent(root.process))}
    parents |= {id(driver): driver for driver in job.drivers}
    above = {id(each) for parent in parents.values() for each in (parent, *job.ancestors(parent))}
    roots = set(job.roots)
    for process in job.now.processes:
        for actor in () if process.exit else job.actors(process):
            if actor.role is Role.LAUNCHER:
                yield actor, _of_launcher(job, process)
            elif actor.is_first and not (actor.is_main or actor.is_inert):  # the process ends when it returns
                yield actor, Could.UNKNOWN
            elif not actor.is_main:
                yield actor, releasers.could(actor, INTERRUPT)
            elif actor in roots or is_loader_worker(process):
                yield actor, releasers.could_a_trainer_interrupt(actor)
            elif id(process) in above:  # it need not kill its child to give up on it
                timed = actor.role is Role.WATCHDOG or _waits_with_a_limit(actor)
                yield actor, Could.YES if timed else Could.UNKNOWN
            else:
                yield actor, releasers.could(actor, INTERRUPT)


def _could_end_a_helper(actor: Actor, helpers: dict[int, Process]) -> bool:
    """Return whether a thread could bring about the death of a helper process that the job waits for.

    That takes no call that a search could find. The helper's own threads can run it into a limit or a broken pipe,
    and if a process that was started with it fails, their pool or loader ends them all.
    """
    process = actor.process
    if actor.role is not None or actor.thread.native or (actor.is_main and process.rank is not None):
        return False
    kin = (each for each in helpers.values() if (each.node, each.parent) == (process.node, process.parent))
    return id(process) in helpers or (actor.is_main and any(each.origin == process.origin for each in kin))


def _of_launcher(job: JobIndex, launcher: Process) -> Could:
    """Return whether a launcher such as torchrun could restart its workers, which needs restarts to be left."""
    final = all(child.restarts_left == 0 for child in job.children(launcher) if not child.exit)
    return Could.NO if final else Could.UNKNOWN


def _waits_with_a_limit(parent: Actor) -> bool:
    thread = parent.thread
    if results := thread.subject(Results):
        return results.timed
    return bool(thread.syscall and thread.syscall.timed and thread.subjects)
