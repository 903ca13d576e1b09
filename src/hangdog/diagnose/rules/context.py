"""Defines what every rule is given: the evidence, the wait-for graph, and shared views of them."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ...libraries import c10d, message_of, users
from ...libraries.base import Meaning
from ...model.base import Stack
from ...model.causes import Cause
from ...model.events import Absent, Event
from ...model.processes import Error, Process
from ...model.report import Finding, Location
from ...model.threads import Work
from .. import work
from ..devices import Device, devices
from ..divergence import Comparison, compare_ranks
from ..divergence.rank_groups import group_by_position
from ..job import Actor, JobIndex
from ..logs.state import Ending, waits_in_cuda
from ..proof.graph import Graph, Node, Wait
from ..release_sites import providers
from ..wording.names import place, thread_name
from .base import blame
from .calls import RanksAtCall, by_call

E = TypeVar("E", bound=Event)

MOST_RANKS_TRACED = 64
MOST_PLACES = 400  # on the paths from one rank

_ATTACH = "`hangdog attach PID` on each node shows where its ranks and threads are."
_RUN_AGAIN = "run it again under `hangdog run`, which shows where every rank and thread is as soon as it stops."
_WATCH_AGAIN = "run it again with a longer `timeout=` in `init_process_group`, so that it can be examined as it waits."


@dataclass(frozen=True)
class WaitPath:
    """A chain of threads, each waiting for the next, from a rank's training thread. Properties describe the last."""

    context: "RuleContext"
    actors: tuple[Actor, ...]
    guesses: int  # as in `Candidate`

    @property
    def job(self) -> JobIndex:
        return self.context.job

    @property
    def actor(self) -> Actor:
        return self.actors[-1]

    @property
    def stack(self) -> Stack:
        return self.actor.thread.stack

    @property
    def wait(self) -> Wait:
        return self.context.graph.waits[self.actor]

    @property
    def stuck(self) -> bool:
        return self.actor in self.context.graph.stuck

    @property
    def who(self) -> str:
        return thread_name(self.job, self.actor)

    @property
    def alone_in_dump(self) -> bool:
        """Return whether a stack dump lists all of a process's threads, and none could wake this chain's last one."""
        thread, wait = self.actor.thread, self.wait
        lists_all = not thread.signalled and bool(thread.ident or self.actor.process.name)
        return lists_all and not (self.job.evidence.has_kernel_state or wait.owners or wait.possible_releasers)

    def blame(self, cause: Cause, summary: str, evidence: Iterable[str | None], fix: str) -> Finding:
        """Return a finding that blames the process of this chain's last thread, at the lines where it waits."""
        return blame(self.job, cause, summary, [self.actor.process], self.here(depth=2), evidence, fix)

    def here(self, depth: int = 1) -> list[Location]:
        """Return the user's lines at which this chain's last thread waits, those of its asyncio tasks first."""
        stacks = (*self.actor.thread.tasks, self.stack)
        return [each for stack in stacks for each in place(self.job, stack, depth=depth)]


@dataclass
class RuleContext:
    job: JobIndex
    graph: Graph
    ending: Ending
    stopped: list[Actor]  # the roots whose standstill is to be explained; none in a job that has died

    def events(self, kind: type[E]) -> list[E]:
        return [event for event in self.job.evidence.events if isinstance(event, kind)]

    @property
    def has_ended(self) -> bool:
        """Return whether the job is known to be dead, so that nothing more can be learnt from its processes."""
        ending = self.ending
        aborted = ending.timed_out and ending.remains is None
        return bool(ending.failed or ending.ended_by or aborted) or self.job.evidence.exit_status is not None

    def next_step(self, while_it_is_there: str = _ATTACH) -> str:
        """Return advice on what to look at in a job that may still be there, or how to learn more of a dead one."""
        if self.has_ended:
            return _WATCH_AGAIN if self.job.evidence.has_clock else _RUN_AGAIN
        if self.job.evidence.has_kernel_state:
            return while_it_is_there
        return f"if the job is still there, {_ATTACH} If not, {_RUN_AGAIN}"

    @property
    def proved(self) -> bool:
        return bool(self.stopped) and self.stopped[0] in self.graph.stuck

    @cached_property
    def _involved(self) -> set[Node]:
        reached = set(self.graph.beyond(self.stopped))
        return reached & self.graph.stuck if self.proved else reached

    @cached_property
    def awaited(self) -> set[int]:
        """Return the ranks that some collective is waiting for."""
        return {node.rank for node in self._involved if isinstance(node, Wait) and node.rank is not None}

    @cached_property
    def waiting(self) -> list[Actor]:
        """Return the training threads that wait for other ranks, or for their GPUs."""
        kinds, waits = ("collective", "p2p", "rendezvous", "gpu"), self.graph.waits
        return [root for root in self.job.roots if root in self._involved and waits[root].kind in kinds]

    @cached_property
    def joining(self) -> list[Actor]:
        return [root for root in self.waiting if self.graph.waits[root].kind == "rendezvous"]

    @cached_property
    def on_kernel(self) -> list[Actor]:
        return [root for root in self.waiting if self.graph.waits[root].kind == "gpu"]

    @cached_property
    def not_in_collective(self) -> list[Actor]:
        """Return the stopped training threads outside any collective: awaited ranks first, then rarer lines."""
        others = self._involved.difference(self.waiting)
        found = [root for root in self.job.roots if root in others and (root.thread.state or root.thread.stack)]
        alike = Counter(root.thread.stack[:1] for root in found)
        return sorted(found, key=lambda root: (root.process.rank not in self.awaited, alike[root.thread.stack[:1]]))

    @cached_property
    def exited(self) -> list[Process]:
        """Return the ranks that some collective waits for, and that have exited."""
        return [process for rank in sorted(self.awaited) if (process := self.job.ranks.get(rank)) and process.exit]

    @cached_property
    def unseen(self) -> list[int]:
        """Return the ranks that some collective waits for, and that are not known to be in one themselves."""
        return sorted(self.awaited - {root.process.rank for root in self.waiting})

    @cached_property
    def calls(self) -> list[RanksAtCall]:
        return by_call(self.graph, self.waiting)

    @cached_property
    def comparison(self) -> Comparison:
        calls = ((process.rank, each) for each in self.calls for process in each.processes)
        sites = {rank: (each.stack, each.lead) for rank, each in calls if rank is not None}
        return compare_ranks(self.job, group_by_position(self.job, sites))

    @property
    def only_waits(self) -> bool:
        """Return whether every stopped rank that was seen waits in a collective, and none has exited or lost a peer."""
        return bool(self.waiting) and not (self.not_in_collective or self.exited or self.joining or self.lost_a_peer)

    @cached_property
    def one_absence_explains(self) -> bool:
        """Return whether an unobserved rank could explain why all others wait. It cannot if two calls conflict."""
        operations = [(each.wait.group, each.wait.operation) for each in self.calls]
        slots = {(group, operation.seq) for group, operation in operations if operation and operation.seq}
        lacks_a_view = self.unseen or (not self.job.evidence.lists_processes and len(self.waiting) == 1)
        return bool(lacks_a_view) and (len(self.calls) == 1 or len(slots) == len(self.calls))

    @cached_property
    def silent(self) -> list[int]:
        """Return the ranks to blame for missing a collective, or none if the log may merely lack their lines."""
        job, unseen = self.job, self.unseen
        if job.evidence.lists_processes:
            return unseen
        if answered := [rank for rank in unseen if rank in job.ranks and job.ranks[rank].memberships]:
            return answered
        # mp.spawn shows the exception of one rank and no other, while the watchdog speaks on each.
        all_speak = len(job.ranks) > 1 or any(each.wait.operation and each.wait.operation.seq for each in self.calls)
        # Senders finish a broadcast by themselves. So one silent rank is the missing root, but several may be past it.
        few = len(unseen) <= (1 if self._all_rooted else len(self.waiting))
        return unseen if all_speak and few and "lines-missing" not in job.now.gap_kinds else []

    @property
    def in_one_call(self) -> bool:
        """Return whether all ranks wait in the same collective, and none is missing from it."""
        return self.only_waits and not self.one_absence_explains and not self.calls_mismatch

    @property
    def calls_mismatch(self) -> bool:
        """Return whether the ranks wait in collectives that do not match, so that none can complete."""
        differ = bool(self.awaited) or len(self.calls) > 1
        return self.only_waits and not self.one_absence_explains and differ and not self.senders_ran_ahead

    @cached_property
    def _all_rooted(self) -> bool:
        operations = (self.graph.waits[root].operation for root in self.waiting)
        return all(each and each.name in c10d.ROOTED for each in operations)

    @cached_property
    def senders_ran_ahead(self) -> bool:
        """Return whether the ranks are at different points of one series of broadcasts, and none is missing."""
        waits = [self.graph.waits[root] for root in self.waiting if self._all_rooted]
        numbered = {(wait.group, op.seq, op.name, op.sizes): wait for wait in waits if (op := wait.operation)}
        numbers = [seq for _, seq, _, _ in numbered]
        if len(numbers) < 2 or len(set(numbers)) < len(numbers) or len({wait.group for wait in waits}) > 1:
            return False
        return not any(self.graph.waits[gate].owners for gate in numbered[min(numbered)].owners)

    @cached_property
    def suspects(self) -> list[Process]:
        """Return the ranks that are missing from the others' collectives, or all if their collectives mismatch."""
        odd = {rank for each in self.events(Absent) for rank in each.ranks}
        odd.update(self.unseen, (root.process.rank for root in self.not_in_collective if root.process.rank is not None))
        if not self.job.evidence.lists_processes and self.waiting:
            odd.update(self.job.ranks.keys() - {root.process.rank for root in self.waiting})
        if self.calls_mismatch:
            odd.update(root.process.rank for root in self.waiting if root.process.rank is not None)
        return [process for rank, process in self.job.ranks.items() if rank in odd]

    @cached_property
    def essential(self) -> list[Process]:
        """Return the processes whose failure would be the whole job's."""
        processes = self.job.now.processes
        if not self.job.evidence.lists_processes:  # a traceback need not say which rank it is from
            return [process for process in processes if not process.multiprocessing]
        if self.job.evidence.exit_status is None:
            return self.exited
        return [process for process in processes if process.rank is not None] or list(processes)

    @cached_property
    def lost_a_peer(self) -> list[tuple[Process, Error]]:
        """Return each process whose peer went away before any wait timed out, with its exception."""
        victims = () if self.ending.timed_out else self.ending.victims
        return [(process, error) for process, error in victims if message_of(error, Meaning.PEER_GONE)]

    @cached_property
    def paths(self) -> dict[Actor, list[WaitPath]]:
        """Map each training thread outside a collective to its chains of waits, one to each thread it depends on."""
        return {root: list(self._paths_from(root)) for root in self.not_in_collective[:MOST_RANKS_TRACED]}

    def _paths_from(self, root: Actor) -> Iterator[WaitPath]:
        queue: deque[tuple[Node, tuple[Actor, ...], int]] = deque([(root, (), 0)])
        seen: set[Node] = set()
        waits = self.graph.waits
        while queue and len(seen) < MOST_PLACES:
            node, path, guesses = queue.popleft()
            if node in seen or (root in self.graph.stuck and node not in self.graph.stuck):
                continue
            seen.add(node)
            if isinstance(node, Actor):
                path = (*path, node)
                yield WaitPath(self, path, guesses)
            wait = waits[node]
            queue.extendleft((owner, path, guesses) for owner in reversed(wait.owners[:MOST_PLACES]))
            only = not wait.owners and len(wait.possible_releasers) == 1
            expected = providers(self.job, node, wait) if isinstance(node, Actor) else []
            queue.extendleft((other, path, guesses) for other in expected if not wait.owners and other in waits)
            queue.extend((other, path, guesses if only else guesses + 1) for other in wait.possible_releasers)

    @cached_property
    def working(self) -> dict[Actor, Work]:
        """Return the awaited threads that show activity, such as a growing file, each with its latest activity."""
        return work.awaited(self.job, self.graph)

    @cached_property
    def devices(self) -> list[Device]:
        return devices(self.job)

    def devices_of(self, process: Process) -> list[Device]:
        return self._devices_by_user.get(id(process), [])

    @cached_property
    def _devices_by_user(self) -> dict[int, list[Device]]:
        found: dict[int, list[Device]] = {}
        for device in self.devices:
            for user in device.users:
                found.setdefault(id(user), []).append(device)
        return found

    def may_await_gpu(self, actor: Actor) -> bool:
        """Return whether a thread may only be waiting for a GPU kernel, in which case it spins and seems busy."""
        return self._has_busy_gpu(actor.process) or actor in self._spinning

    def _has_busy_gpu(self, process: Process) -> bool:
        call = self.job.main(process).thread.native_call
        has_run_python = call and not call.seconds
        # On a GPU that ranks share, the kernel may be another rank's, waiting for this one.
        own = (each for each in self.devices_of(process) if sum(user.rank is not None for user in each.users) < 2)
        return not has_run_python and any(device.load in ("spinning", "working") for device in own)

    @cached_property
    def _spinning(self) -> set[Actor]:
        """Return the running training threads that seem to busy-wait for a GPU, judged together by source line."""
        by_line: dict[Stack, list[Actor]] = {}
        for root in self.not_in_collective:
            if self.graph.waits[root].kind == "running":
                by_line.setdefault(users(root.thread.stack)[:1], []).append(root)
        shown = len(self.not_in_collective) + len(self.waiting)

        def spin(roots: list[Actor]) -> bool:
            most = not self.job.evidence.lists_processes and 2 * len(roots) > shown > 1
            return most or any(waits_in_cuda(root.thread) or self._has_busy_gpu(root.process) for root in roots)

        return {root for roots in by_line.values() if spin(roots) for root in roots}
