"""Grades a graph in which some root is stuck: hung, likely hung, or neither.

The graph's own `stuck` takes every assumption for granted, which suits the search for a cause. A verdict must not.
So the spread is run again with the threads put back that were ruled out on too weak a basis: first those that were
merely not seen, which leaves a likely hang, then those that a search ruled out, which leaves a proof.

Ways out are judged for the job as a whole, and not for each wait. Whoever can end one process can end the hang of any
other, since the launcher or a parent then ends or replaces the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeGuard

from ...libraries.base import Role
from ...libraries.torch_data import is_loader_worker
from ...model.processes import Process
from ...model.threads import Results
from ..job import Actor, JobIndex
from .assumptions import Assumption, Basis
from .graph import Graph, Node, Wait, never_moving
from .releasers import INTERRUPT, Answer, Could, Releasers


@dataclass
class Proof:
    grade: Literal["hung", "likely hung"] | None = None
    assumptions: set[Assumption] = field(default_factory=set)
    way_out: Actor | None = None  # who may yet end the stuck part
    way_out_is_known: bool = False  # it is seen to be able to, as opposed to not seen to be unable to
    doubt: Assumption | None = None  # that would have been needed, and that nothing supports


def prove(job: JobIndex, graph: Graph, two_looks: bool) -> Proof:
    """With `two_looks` off, it is a forecast, which counts on what a thorough look has yet to find out."""
    roots = [root for root in job.roots if root in graph.stuck]
    if not roots:
        return Proof()
    trial = _Trial(job, graph, roots, Releasers(job, two_looks))
    likely = trial.trusting(_least_basis(two_looks))
    if not likely.grade or all(each.basis is Basis.FACT for each in likely.assumptions):
        return likely
    proved = trial.trusting(Basis.FACT)
    return proved if proved.grade else likely


def likely_stuck(graph: Graph, two_looks: bool) -> set[Node]:
    """The nodes that are hung or likely hung, whatever ways out the job has."""
    return never_moving(*_with_restored(graph, [], _least_basis(two_looks)))


def _least_basis(two_looks: bool) -> Basis:
    return Basis.SEARCH if two_looks else Basis.NOT_YET


class _Trial:
    def __init__(self, job: JobIndex, graph: Graph, roots: list[Actor], releasers: Releasers) -> None:
        self._graph, self._roots = graph, roots
        self._facts = {Assumption.NO_OUTSIDER}
        self._ways_out: dict[Actor, Answer] = {}
        helpers = _helpers(job, graph, roots)
        for actor, plain in ways_out(job, releasers):
            answer = _beside_helpers(actor, plain, helpers) if helpers else plain
            if isinstance(answer, Assumption) and answer.basis is Basis.FACT:
                self._facts.add(answer)
            else:
                self._ways_out[actor] = answer
        self._alarmed = next((job.main(each) for each in job.now.processes if each.alarm and not each.exit), None)

    def trusting(self, least: Basis) -> Proof:
        """What is shown if only assumptions with that basis or a firmer one are made."""
        if self._alarmed:
            return Proof(way_out=self._alarmed, way_out_is_known=True)
        suspects = [each for each, answer in self._ways_out.items() if not _is_trusted(answer, least)]
        waits, restored = _with_restored(self._graph, suspects, least)
        stuck = never_moving(waits, restored) if restored or suspects else self._graph.stuck
        if escapes := [each for each in suspects if each not in stuck]:
            first = min(escapes, key=lambda each: self._ways_out[each] is not Could.YES)
            return Proof(way_out=first, way_out_is_known=self._ways_out[first] is Could.YES)
        roots = [root for root in self._roots if root in stuck]
        if not roots:
            return Proof(doubt=next((each for each in _made(waits, self._roots) if each.basis < least), None))
        return self._graded(_made(waits, [*roots, *suspects], stuck), least)

    def _graded(self, in_waits: set[Assumption], least: Basis) -> Proof:
        """The proof that rests on those assumptions, and on the ones that closed the ways out."""
        made = {each for each in (*in_waits, *self._ways_out.values()) if _is_trusted(each, least)}
        return Proof("hung" if all(each.basis is Basis.FACT for each in made) else "likely hung", made | self._facts)


def _with_restored(
    graph: Graph, suspects: list[Actor], least: Basis
) -> tuple[dict[Node, Wait], dict[Node, list[Node | None]]]:
    """The graph grown by the suspects and by all who are not ruled out after all, and the edges to the latter."""
    waits, done = dict(graph.waits), 0
    restored: dict[Node, list[Node | None]] = {}
    graph.extend(waits, suspects)
    while fresh := list(waits.items())[done:]:
        done = len(waits)
        for node, wait in fresh:
            if wait.exclusions and (back := [who for why, who in wait.exclusions if why.basis < least]):
                restored[node] = back
                graph.extend(waits, filter(None, back))
    return waits, restored


def _is_trusted(answer: Answer, least: Basis) -> TypeGuard[Assumption]:
    return isinstance(answer, Assumption) and answer.basis >= least


def _made(waits: dict[Node, Wait], starts: list[Actor], within: set[Node] | None = None) -> set[Assumption]:
    """The assumptions of the starts' waits, and of all that those lead to."""
    seen: set[Node] = set(starts)
    pending, made = list(seen), set()
    for node in pending:
        wait = waits[node]
        targets = [*wait.owners, *wait.possible_releasers]
        for assumption, ruled_out in wait.exclusions:
            made.add(assumption)
            if ruled_out is not None and ruled_out in waits:
                targets.append(ruled_out)
        for target in targets:
            if target not in seen and (within is None or target in within):
                seen.add(target)
                pending.append(target)
    return made


def ways_out(job: JobIndex, releasers: Releasers) -> Iterator[tuple[Actor, Answer]]:
    """Every thread of the job, with whether it could end or replace a stuck part."""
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


def _helpers(job: JobIndex, graph: Graph, roots: list[Actor]) -> dict[int, Process]:
    """The processes that the roots wait for, other than ranks: loader workers, pools and programs."""
    own = {id(root.process) for root in job.roots}
    awaited = (node.process for node in graph.beyond(roots) if isinstance(node, Actor))
    return {id(each): each for each in awaited if id(each) not in own and each.rank is None}


def _beside_helpers(actor: Actor, answer: Answer, helpers: dict[int, Process]) -> Answer:
    """A job often survives a helper's death, and that takes no call that reading could find.

    Its own threads can run it into a limit or a broken pipe. If one that was started with it fails, their pool or
    loader ends them all. Any other thread can close what it depends on.
    """
    process = actor.process
    if not isinstance(answer, Assumption) or actor.role is not None or actor.thread.native:
        return answer
    if actor.is_main and process.rank is not None:
        return answer
    kin = (each for each in helpers.values() if (each.node, each.parent) == (process.node, process.parent))
    if id(process) in helpers or (actor.is_main and any(each.origin == process.origin for each in kin)):
        return Could.UNKNOWN
    return Assumption.HELPERS_LIVE if answer is Assumption.READ_IN_FULL else answer


def _of_launcher(job: JobIndex, launcher: Process) -> Answer:
    """One that restarts its workers is a way out for as long as any of them may still fail."""
    final = all(child.restarts_left == 0 for child in job.children(launcher) if not child.exit)
    return Assumption.NO_WATCHDOG if final else Could.UNKNOWN


def _waits_with_a_limit(parent: Actor) -> bool:
    thread = parent.thread
    if results := thread.subject(Results):
        return results.timed
    return bool(thread.syscall and thread.syscall.timed and thread.subjects)
