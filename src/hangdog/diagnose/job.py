"""Indexes the evidence: who is whose child, which process is which rank, and which threads train."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..libraries import cpython, role_of
from ..libraries.base import Role
from ..model.base import Frame, Source
from ..model.events import Step
from ..model.evidence import Evidence, Snapshot
from ..model.processes import Descriptor, Process
from ..model.threads import Thread
from .trainer import stand_in

Key = tuple[str, int | None]
_NO_SOURCE = Source("")
_INERT = (Role.HOUSEKEEPING, Role.IDLE, Role.TRACKER, Role.COMMUNICATION)


@dataclass(slots=True, eq=False)
class Actor:
    """A thread together with its process: a node of the wait-for graph."""

    process: Process
    thread: Thread
    role: Role | None = None
    leads: bool | None = None  # None: it does if it is the first thread

    @property
    def is_inert(self) -> bool:
        """Whether this is a library's thread that does nothing for other threads of its own accord."""
        return self.role in _INERT

    @property
    def is_main(self) -> bool:
        """Whether this thread leads its process: Python's main thread, unless that left the training to another."""
        return self.is_first if self.leads is None else self.leads

    @property
    def is_first(self) -> bool:
        """Whether the program began on this thread. Signal handlers run there, and the process ends when it returns."""
        return self.thread.tid == self.process.pid


class JobIndex:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.now = evidence.snapshots[-1] if evidence.snapshots else Snapshot()
        self.processes: dict[Key, Process] = {(p.node, p.pid): p for p in self.now.processes}
        self._actors: dict[int, list[Actor]] = {}
        self._active: dict[int, list[Actor]] = {}
        self._earlier: dict[int, dict[int, Actor]] = {}

    def actors(self, process: Process) -> list[Actor]:
        """Return a process's threads, the main one first. Even a process that was not seen has a main thread."""
        if id(process) not in self._actors:
            threads = [process.main or Thread(process.pid), *(t for t in process.threads if t.tid != process.pid)]
            actors = [Actor(process, thread, role_of(process, thread)) for thread in threads]
            if lead := stand_in(process):
                for actor in actors:
                    actor.leads = actor.thread is lead
                actors.sort(key=lambda actor: not actor.leads)
            self._actors[id(process)] = actors
        return self._actors[id(process)]

    def main(self, process: Process) -> Actor:
        return self.actors(process)[0]

    def active(self, process: Process) -> list[Actor]:
        """Return a living process's threads, except library threads that never wake others, such as idle pools."""
        if id(process) not in self._active:
            alive = () if process.exit else self.actors(process)
            self._active[id(process)] = [actor for actor in alive if not actor.is_inert]
        return self._active[id(process)]

    def by_ident(self, process: Process, ident: int | None) -> Actor | None:
        return next((a for a in self.actors(process) if ident is not None and a.thread.ident == ident), None)

    def parent(self, process: Process) -> Process | None:
        return self.processes.get((process.node, process.parent))

    def children(self, process: Process) -> list[Process]:
        return self._children.get((process.node, process.pid), [])

    def ancestors(self, process: Process) -> Iterator[Process]:
        seen = {process.pid}  # a reused pid can close a loop
        while (parent := self.parent(process)) and parent.pid not in seen:
            seen.add(parent.pid)
            yield (process := parent)

    def descendants(self, process: Process) -> list[Process]:
        found = list(self.children(process))
        for each in found:
            found += [child for child in self.children(each) if child is not process]
        return [each for each in found if each is not process]

    def rank_of(self, process: Process) -> int | None:
        """Return a process's own rank, or else that of its nearest ancestor that has one."""
        if process.rank is not None:
            return process.rank
        return next((each.rank for each in self.ancestors(process) if each.rank is not None), None)

    def source(self, frame: Frame) -> Source:
        return self.evidence.sources.get(frame.key, _NO_SOURCE)

    def earlier(self, actor: Actor) -> Actor | None:
        """Return the same thread as it was in the previous snapshot of the job, or None if it was not there."""
        process = self._before.get((actor.process.node, actor.process.pid))
        if process is None:
            return None
        if id(process) not in self._earlier:
            self._earlier[id(process)] = {thread.tid: Actor(process, thread) for thread in process.threads}
        return self._earlier[id(process)].get(actor.thread.tid)

    def holders(self, node: str, channel: str) -> list[tuple[Process, int, Descriptor]]:
        return self._channels.get((node, channel), [])

    def neighbours(self, process: Process) -> list[Process]:
        """Return the living processes on the same node as this one, itself included."""
        return self._living_by_node.get(process.node, [])

    @cached_property
    def ranks(self) -> dict[int, Process]:
        """The process of each rank. Where a launcher has restarted one, the living process, or else the last to die."""
        ranked = sorted(filter(self._is_a_rank, self.now.processes), key=_lifetime)
        return {process.rank: process for process in ranked if process.rank is not None}

    @cached_property
    def runners(self) -> list[Process]:
        """The living drivers and workers of a runtime such as Ray."""
        return [process for process in self.now.processes if process.runner and not process.exit]

    @cached_property
    def drivers(self) -> list[Process]:
        return [process for process in self.runners if process.runner and process.runner.driver]

    @cached_property
    def by_actor(self) -> dict[str, Process]:
        return {each.runner.actor: each for each in self.runners if each.runner and each.runner.actor}

    @cached_property
    def steps(self) -> list[Step]:
        """The last step and epoch counts that the job printed, if the evidence is from a log."""
        return [event for event in self.evidence.events if isinstance(event, Step)]

    @cached_property
    def ranks_are_ambiguous(self) -> bool:
        """Whether two living processes claim one rank, so that a collective cannot be matched to its members."""
        living = [p.rank for p in self.now.processes if p.rank is not None and not p.exit]
        return len(living) != len(set(living))

    @cached_property
    def has_lost_a_thread(self) -> bool:
        """Whether any thread has started or ended since the previous snapshot, or an omitted idle one has run."""
        return any(_threads_of(then) != _threads_of(self.processes.get(key)) for key, then in self._before.items())

    @cached_property
    def roots(self) -> list[Actor]:
        """The training thread of each living rank or, in a job without ranks, of its topmost processes."""
        living = [process for process in self.now.processes if not process.exit]
        ranked = list(filter(self._is_a_rank, living))
        return [self.main(process) for process in ranked or self._above_trainers(living) or self._outermost(living)]

    def _is_a_rank(self, process: Process) -> bool:
        """Return whether a process has a rank, and is not a rank's helper that joined a group under the same number."""
        parent = self.parent(process)
        return process.rank is not None and not (parent and parent.joined and parent.rank == process.rank)

    def _above_trainers(self, living: list[Process]) -> list[Process]:
        """Return the topmost Python ancestor of each process that trains, as a parent may give up on its child.

        In a Ray job, the drivers stand in for their workers.
        """
        tops = {}
        for process in self.drivers or [each for each in living if each.progress and each.progress.count]:
            above = (each for each in self.ancestors(process) if each.probe != "absent" and not each.exit)
            top = [process, *above][-1]
            tops[id(top)] = top
        return list(tops.values())

    def _outermost(self, living: list[Process]) -> list[Process]:
        """Return the top of each node's process tree. Evidence from a log file has no tree, and gives all processes."""
        orphans = [each for each in living if not (parent := self.parent(each)) or parent.exit]
        first_on_each_node = {each.node: each for each in reversed(orphans)}
        return list(first_on_each_node.values())[::-1] if self.evidence.lists_processes else orphans

    @cached_property
    def _children(self) -> dict[Key, list[Process]]:
        children = defaultdict(list)
        for process in self.now.processes:
            children[process.node, process.parent].append(process)
        return children

    @cached_property
    def _before(self) -> dict[Key, Process]:
        return {(p.node, p.pid): p for snapshot in self.evidence.snapshots[-2:-1] for p in snapshot.processes}

    @cached_property
    def _living_by_node(self) -> dict[str, list[Process]]:
        nodes = defaultdict(list)
        for process in self.now.processes:
            if not process.exit:
                nodes[process.node].append(process)
        return nodes

    @cached_property
    def _channels(self) -> dict[tuple[str, str], list[tuple[Process, int, Descriptor]]]:
        channels = defaultdict(list)
        for process in self.now.processes:
            for fd, descriptor in (process.descriptors or {}).items():
                channels[process.node, descriptor.channel].append((process, fd, descriptor))
        return channels


def _threads_of(process: Process | None) -> tuple[set[int], int]:
    return ({thread.tid for thread in process.threads}, process.left_out) if process else (set(), 0)


def _lifetime(process: Process) -> tuple[float, int]:
    return (process.exit.time, process.exit.order) if process.exit else (float("inf"), 0)


def is_forked(process: Process) -> bool:
    stack = process.main.stack if process.main else ()
    return process.fork is not None or bool(cpython.FORK.on(stack) and cpython.is_multiprocessing(stack))
