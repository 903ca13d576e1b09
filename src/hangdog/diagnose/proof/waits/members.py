"""Works out which ranks a collective still lacks, in the same way for every backend.

There is one node for each operation and one for each absent rank, so the graph grows in step with the job.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from ....libraries import backend_named, c10d, gloo, library_top, once_per_stack
from ....libraries.base import Backend
from ....model.base import Stack
from ....model.collectives import Group, Membership, Operation
from ....model.processes import Process
from ....model.threads import Call
from ...job import Actor, JobIndex
from ..assumptions import Gap, Guess
from ..graph import Blocked, Wait
from ..releasers import COMMUNICATE, Releasers

DEADLINE_MARGIN_S = 60
NEAR_DEADLINE = "its time-out is near, or not known"
MOST_COMPARED = 200_000  # members with operations, in one group: each rank may wait in an operation of its own
TOO_MANY = "its group's ranks are in too many different operations to compare them all"
WORLD = ""  # stands for all ranks, where the evidence names no group

Pending = tuple[str, Operation]  # with the key of its group


class Standing(Enum):
    """Whether a rank has yet to issue a given collective, has issued it or a different one, or has finished it."""

    ABSENT = auto()
    UNSEEN = auto()
    ELSEWHERE = auto()  # it has issued another kind of operation in its place
    UNEQUAL = auto()  # it has issued one of another size or type, or has finished another kind
    ISSUED = auto()
    PAST = auto()


def kernel_deadline_is_near(actor: Actor) -> bool:
    """Return whether the kernel will soon end the wait of a thread, or of a backend's thread that works for it.

    That is the time-out in force, whatever the group's setting or the source says now.
    """
    carriers = (each for each in actor.process.threads if each.native and gloo.owns_thread(each))
    return any(
        each.time_left_s is not None and each.time_left_s <= DEADLINE_MARGIN_S for each in (actor.thread, *carriers)
    )


def deadline_is_near(timeout_s: float | None, waited_s: float | None) -> bool:
    return timeout_s is None or waited_s is None or timeout_s - waited_s <= DEADLINE_MARGIN_S


@once_per_stack
def called(stack: Stack) -> str | None:
    """Return the name of the collective that a stack is in: None for none, and empty if its kind does not show."""
    return c10d.collective_on(library_top(stack))


def label(operation: Operation) -> str:
    return f"{operation.name} #{operation.seq}" if operation.seq else operation.name


def transfer_label(name: str, peer: int | None) -> str:
    return name if peer is None else f"{name} {'to' if name == 'send' else 'from'} rank {peer}"


def membership_of(process: Process, key: str) -> Membership | None:
    return next((each for each in process.memberships if each.group == key), None)


class Members:
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self.job, self.releasers = job, releasers
        self.doomed: set[Wait] = set()  # gates that no member can open any more
        self.unequal: set[Wait] = set()  # gates that a member has answered with another size
        self._gates: dict[object, Wait] = {}
        self._compared: Counter[str] = Counter()
        self._arrivals: dict[int, Wait] = {}
        self._unlisted: dict[str, Group] = {}

    def group(self, key: str) -> Group:
        found = self.job.now.groups.get(key)
        if found and found.ranks:
            return found
        if key not in self._unlisted:
            ranks = self.job.ranks
            size = max([*(each.world_size or 0 for each in ranks.values()), max(ranks, default=-1) + 1])
            members = range(size) if key in (WORLD, "0") else (r for r, p in ranks.items() if membership_of(p, key))
            self._unlisted[key] = Group(tuple(members), backend=found.backend if found else "")
        return self._unlisted[key]

    def backend(self, key: str) -> Backend | None:
        group = self.job.now.groups.get(key)
        return backend_named(group.backend if group else "")

    def is_on_stream(self, key: str) -> bool:
        return bool((backend := self.backend(key)) and backend.on_stream)

    def timeout_s(self, actor: Actor) -> float | None:
        """Return the time-out of the thread's distributed call, or else the shortest of its rank's groups."""
        call = actor.thread.subject(Call) or Call()
        keys = [call.group] if call.group else [each.group for each in actor.process.memberships]
        return call.timeout_s or min((self.group(key).timeout_s or 0.0 for key in keys), default=None)

    def arrival(self, rank: int) -> Wait:
        """Return the wait-for graph node that stands for this rank making its next distributed call."""
        if rank not in self._arrivals:
            process = self.job.ranks.get(rank)
            arrival = self._arrivals[rank] = Blocked("collective", f"rank {rank}", rank=rank)
            if process is None:
                arrival.may_move_because = "it was not seen"
            elif self.job.ranks_are_ambiguous:
                arrival.may_move_because = "several processes claim one rank"
            elif not process.exit:
                main, *side = self.job.actors(process)
                arrival.owners = [main]
                self.releasers.add(arrival, side, COMMUNICATE)
        return self._arrivals[rank]

    def anyone(self, key: str) -> Wait:
        """Return the wait-for graph node that stands for any rank of group `key` making a distributed call."""
        if key not in self._gates:
            self._gates[key] = Blocked("p2p", "any rank", [self.arrival(rank) for rank in self.group(key).ranks])
        return self._gates[key]

    def gate(
        self, key: str, operation: Operation, delay: Callable[[int, Operation], Wait | None] | None = None
    ) -> Wait:
        """Return the wait-for graph node for a collective in group `key`, which waits for the ranks that it lacks.

        `delay` returns what holds back a rank that has queued it. The node's kind is `gpu` where one rank has finished
        the collective, so that all have done their part.
        """
        identity = (key, operation.seq, operation.name, operation.on_gpu and operation.payload, bool(delay))
        if identity in self._gates:
            return self._gates[identity]
        self._compared[key] += len(self.group(key).ranks)
        if self._compared[key] > MOST_COMPARED:
            return Wait("collective", label(operation), may_move_because=TOO_MANY, operation=operation, group=key)
        owners: list[Wait] = []
        gate = self._gates[identity] = Blocked("collective", label(operation), owners, operation=operation, group=key)
        is_one_sided = self.is_one_sided(key, operation)
        for rank in self.group(key).ranks:
            standing, theirs = self.standing(rank, key, operation)
            if standing is Standing.PAST and operation.on_gpu and not is_one_sided:
                self._gates[identity] = Wait("gpu", gate.what, may_move_because=f"rank {rank} has finished it")
                return self._gates[identity]
            if standing is Standing.UNSEEN:
                owners.append(replace(self._absence(rank), gaps=[(Gap.RECORDS, None)]))
            elif standing is Standing.UNEQUAL:
                owners.append(replace(self._absence(rank), guesses=[Guess.UNEQUAL]))
                self.unequal.add(gate)
            elif standing in (Standing.ABSENT, Standing.ELSEWHERE):
                owners.append(self.arrival(rank))
                if standing is Standing.ELSEWHERE or ((process := self.job.ranks.get(rank)) and process.exit):
                    self.doomed.add(gate)
            elif delay and theirs and (held := delay(rank, theirs)):
                owners.append(held)
        gate.needs_all = not owners or not is_one_sided
        if not self.backend(key):
            gate.may_move_because = f"it is not known how {self.group(key).backend} waits"
        return gate

    def _absence(self, rank: int) -> Wait:
        return Blocked("collective", f"rank {rank}", [self.arrival(rank)], rank=rank)

    def is_one_sided(self, key: str, operation: Operation) -> bool:
        return operation.is_transfer or not (backend := self.backend(key)) or operation.name in backend.one_sided

    def standing(self, rank: int, key: str, operation: Operation) -> tuple[Standing, Operation | None]:
        """Return whether a rank has issued or finished a collective, and its own entry for it if still pending."""
        process = self.job.ranks.get(rank)
        if process is None or process.exit:
            return Standing.ABSENT, None
        membership = membership_of(process, key) or Membership(key, recorded=False)
        if not operation.seq or (membership.issued is None and membership.pending):
            return self._standing_by_name(process, membership, operation)
        if not membership.recorded or (membership.issued is None and not membership.overwritten):
            return Standing.UNSEEN, None
        if (membership.issued or 0) < operation.seq:
            return Standing.ABSENT, None
        return self._standing_if_issued(membership, operation)

    def _standing_if_issued(self, membership: Membership, operation: Operation) -> tuple[Standing, Operation | None]:
        key = membership.group
        if theirs := _numbered(membership.pending, operation):
            standing = self._compare(key, operation, theirs)
            return standing, theirs if standing is Standing.ISSUED else None
        if operation.on_gpu and any(each.seq < operation.seq and not each.is_transfer for each in membership.pending):
            return Standing.ISSUED, operation  # a list that was cut short
        done = self._finished_in_place_of(membership, operation) if operation.on_gpu else None
        is_past = done is None or self._compare(key, operation, done) is Standing.ISSUED
        return Standing.PAST if is_past else Standing.UNEQUAL, None

    def _finished_in_place_of(self, membership: Membership, operation: Operation) -> Operation | None:
        """Return the collective that a rank finished under the same sequence number as `operation`, or None."""
        if done := _numbered(membership.finished, operation):
            return done
        site = membership.history.site_of(operation.seq) if membership.history else None
        recalled = Operation(operation.seq, site.name) if site else None
        return recalled if recalled and self.is_one_sided(membership.group, recalled) else None

    def _standing_by_name(
        self, process: Process, membership: Membership, operation: Operation
    ) -> tuple[Standing, Operation | None]:
        """Return whether a rank has issued a collective that has no sequence number, going by the name alone."""
        theirs = next((each for each in membership.pending if each.name == operation.name), None)
        if operation.on_gpu:
            return Standing.ISSUED if theirs else Standing.ABSENT if membership.recorded else Standing.UNSEEN, theirs
        timed_out = (each.name for own in process.memberships for each in own.pending if each.timed_out)
        calls = (called(actor.thread.stack) for actor in self.job.actors(process))
        is_in = theirs or operation.name in timed_out or any(each in (operation.name, "") for each in calls)
        return Standing.ISSUED if is_in else Standing.ABSENT, None

    def _compare(self, key: str, ours: Operation, theirs: Operation) -> Standing:
        kinds = {(each.name, each.elements) for each in (ours, theirs)}
        if kinds == {("barrier", None), ("all_reduce", 1)} and (own := self.backend(key)) and own.barrier_is_all_reduce:
            return Standing.ISSUED
        if ours.name != theirs.name:
            return Standing.ELSEWHERE
        known = (pair for pair in zip(ours.payload, theirs.payload, strict=True) if None not in pair)
        differ = ours.on_gpu and any(mine != yours for mine, yours in known)
        return Standing.UNEQUAL if differ else Standing.ISSUED


def _numbered(operations: tuple[Operation, ...], like: Operation) -> Operation | None:
    return next((each for each in operations if each.seq == like.seq and not each.is_transfer), None)
