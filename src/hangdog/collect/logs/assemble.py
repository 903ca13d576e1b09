"""Puts the parsers' facts together as `Evidence`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count
from typing import TypeVar

from msgspec.structs import replace

from ...model.base import Quote
from ...model.collectives import Group, Membership, Operation
from ...model.events import AnyEvent, Cancelled, Complaint, OomKill, ProcessEvent, Step
from ...model.evidence import FORMAT, Evidence, Snapshot
from ...model.gpus import Gpu
from ...model.processes import Error, Exit, Process
from ...model.threads import Thread
from . import timing
from .formats.watchdog import DEFAULT_GROUP
from .identity import identify
from .job import KEPT, LOOKS_KEPT, LoggedJob, ProcessDraft
from .stacks import is_distributed

LAST_LINES = 25  # of a file, in which an error is at its end
T = TypeVar("T")
Look = tuple[Thread, ...]


def assemble(job: LoggedJob) -> Evidence:
    return _Assembly(job).evidence()


class _Assembly:
    def __init__(self, job: LoggedJob) -> None:
        self._job = job
        self._latest_step = max(job.last_step.values(), default=0)
        self._lengths = {file.name: file.lines for file in job.files}
        self._made_up = count(-1, -1)
        self._processes: dict[ProcessDraft, Process] = {}
        self._looks: list[tuple[Process, list[Look]]] = []
        self._rounds = _gpu_rounds(job)

    def evidence(self) -> Evidence:
        job = self._job
        identities = identify(job)
        _separate_siblings(identities)
        parents = {draft.parent for drafts in identities for draft in drafts}
        for drafts in identities:
            if any(draft in parents or _is_process(draft) for draft in drafts):
                self._add_process(drafts)
        self._link_gpus()
        for draft, process in self._processes.items():
            if parent := self._processes.get(draft.parent) if draft.parent else None:
                process.parent = parent.pid
        events = self._events([draft for drafts in identities for draft in drafts])
        quiet_s, overdue = timing.quiet(job)
        evidence = Evidence(FORMAT, "logs", self._snapshots(), events, job.sources, quiet_s=quiet_s, overdue=overdue)
        return replace(evidence, has_clock=False, lists_processes=False, has_kernel_state=False)

    def _is_at_the_end(self, quotes: Iterable[Quote]) -> bool:
        return any(self._lengths.get(quote.file, 0) - quote.line <= LAST_LINES for quote in quotes)

    def _order(self, quotes: Iterable[Quote]) -> int:
        """Return a sort key for quoted log lines: the first one's number, aligned across files at the last step."""
        first = next(iter(quotes), None)
        return first.line - self._job.last_step.get(first.file, 0) + self._latest_step if first else 0

    def _add_process(self, drafts: list[ProcessDraft]) -> None:
        whole = _merged(drafts)
        pid = whole.pid or next(self._made_up)
        looks = [tuple(replace(each, tid=each.tid or pid) for each in look) for look in whole.looks[-LOOKS_KEPT:]]
        threads, joined = looks[-1] if looks else (), _has_joined(whole)
        process = Process(
            pid,
            node=whole.node,
            name=whole.name,
            rank=whole.rank,
            world_size=self._job.world_size if joined else None,
            joined=joined,
            threads=threads,
            memberships=self._ordered(_memberships(drafts)),
            multiprocessing=whole.child,
            errors=self._errors(whole.errors),
            exit=self._exit(whole.exits),
            seen=max((self._order(thread.quotes) for thread in threads), default=0),
            quotes=tuple(whole.quotes[-KEPT:]),
        )
        self._processes.update(dict.fromkeys(drafts, process))
        self._looks.append((process, looks))

    def _ordered(self, memberships: tuple[Membership, ...]) -> tuple[Membership, ...]:
        for operation in (operation for membership in memberships for operation in membership.pending):
            operation.order = self._order(operation.quotes)
        return memberships

    def _errors(self, errors: list[Error]) -> tuple[Error, ...]:
        for error in errors:
            error.order = self._order(error.quotes)
            error.at_the_end = error.kind == "logged" and self._is_at_the_end(error.quotes)
        return tuple(sorted(errors, key=lambda error: error.order)[-KEPT:])

    def _exit(self, exits: list[Exit]) -> Exit | None:
        """Merge a log's reports of one process's exit: the first gives the time and reason, and the last the code."""
        if not exits:
            return None
        exits.sort(key=lambda end: self._order(end.quotes))
        return replace(
            exits[0],
            code=_last(end.code for end in exits),
            order=self._order(exits[0].quotes),
            quotes=tuple(quote for end in exits for quote in end.quotes)[:KEPT],
        )

    def _link_gpus(self) -> None:
        gpus = {gpu.uuid: gpu for gpus in self._rounds for gpu in gpus}
        by_pid = defaultdict(set)
        for gpu in (gpu for gpus in self._rounds for gpu in gpus):
            for pid in gpu.pids:
                by_pid[pid].add(gpu.uuid)
        # A device's number means a GPU of the table only while there is one node.
        one_node = len(self._job.gpu_rounds) == 1 and len({draft.node for draft in self._processes} - {""}) <= 1
        by_index = {gpu.index: uuid for uuid, gpu in gpus.items() if one_node and gpu.index is not None}
        for draft, process in self._processes.items():
            if process.pid in by_pid:
                process.gpus = tuple(sorted(by_pid[process.pid]))
            elif draft.device is not None and draft.device in by_index:
                process.gpus = (by_index[draft.device],)

    def _events(self, drafts: list[ProcessDraft]) -> tuple[AnyEvent, ...]:
        owned = [entry for table in self._job.events.values() for entry in table.values()]
        owned += [(step, draft) for draft in drafts for step in draft.steps]
        by_pid = {process.pid: process for process, _ in self._looks}
        for event, owner in owned:
            event.order = self._order(event.quotes)
            if isinstance(event, ProcessEvent) and owner and (process := self._processes.get(owner)):
                event.pid, event.rank, event.node = process.pid, process.rank, process.node
            elif isinstance(event, OomKill) and (victim := by_pid.get(event.pid or 0)):
                event.rank = victim.rank if victim.rank is not None else by_pid.get(victim.parent or 0, victim).rank
            else:
                self._place_in_file(event)
        # A progress bar stands before the message that was printed onto its line.
        return tuple(sorted((event for event, _ in owned), key=lambda each: (each.order, not isinstance(each, Step))))

    def _place_in_file(self, event: AnyEvent) -> None:
        if isinstance(event, Cancelled):
            timing.add_silence(self._job, event)
        elif isinstance(event, Complaint):
            # The end of a file without steps may be older than the steps in another.
            in_order = not self._job.last_step or event.quotes[0].file in self._job.last_step
            event.at_the_end = in_order and self._is_at_the_end(event.quotes)

    def _snapshots(self) -> tuple[Snapshot, ...]:
        """Return a log's stack dumps and GPU tables as snapshots, oldest first. Only the last has errors and exits."""
        snapshots = []
        for age in range(max(1, len(self._rounds), *(len(looks) for _, looks in self._looks)), 0, -1):
            seen = [(process, looks[-age]) for process, looks in self._looks if len(looks) >= age]
            gpus = self._rounds[-age] if len(self._rounds) >= age else ()
            quoted = [*(thread.quotes for _, look in seen for thread in look), *(gpu.quotes for gpu in gpus)]
            processes = tuple(replace(process, threads=look, exit=None, errors=()) for process, look in seen)
            snapshots.append(Snapshot(0.0, processes, gpus=gpus, order=max(map(self._order, quoted), default=0)))
        last = snapshots[-1]
        ordered = sorted((process for process, _ in self._looks), key=lambda p: (p.rank is None, p.rank or 0))
        _doubt_counts_of_transfers(ordered)
        last.processes, last.groups = tuple(ordered), self._groups(ordered)
        last.gaps = (*[file.launches for file in self._job.files if file.launches][:1], *self._job.gaps)
        last.gap_kinds = frozenset(self._job.gap_kinds)
        return tuple(snapshots)

    def _groups(self, processes: list[Process]) -> dict[str, Group]:
        groups = {}
        for key in dict.fromkeys(membership.group for process in processes for membership in process.memberships):
            group = groups[key] = replace(self._job.groups.get(key.partition("/")[0], Group((), backend="nccl")))
            if key == DEFAULT_GROUP and not group.ranks:
                group.ranks = tuple(range(self._job.world_size or 0))
        return groups


def _last(values: Iterable[T | None]) -> T | None:
    return next((value for value in reversed(list(values)) if value is not None), None)


def _merged(drafts: list[ProcessDraft]) -> ProcessDraft:
    """Merge the partial records that a log gave of one process into one record, leaving out process groups."""
    whole = ProcessDraft(rank=drafts[0].rank)
    for draft in drafts:
        whole.pid, whole.node, whole.name = draft.pid or whole.pid, draft.node or whole.node, draft.name or whole.name
        whole.joined |= draft.joined
        whole.child |= draft.child
        whole.looks += draft.looks
        whole.errors += draft.errors
        whole.exits += draft.exits
        whole.quotes += draft.quotes
    return whole


def _has_joined(draft: ProcessDraft) -> bool:
    stacks = [*(thread.stack for look in draft.looks for thread in look), *(error.stack for error in draft.errors)]
    return draft.rank is not None or draft.joined or any(map(is_distributed, stacks))


def _is_process(draft: ProcessDraft) -> bool:
    """Return whether a record parsed from a log describes a real process, and not just a source of some lines."""
    named = draft.rank is not None or draft.pid is not None
    return named or bool(draft.looks or draft.errors or draft.exits or draft.memberships)


def _memberships(drafts: list[ProcessDraft]) -> tuple[Membership, ...]:
    """Merge a rank's group state from the Flight Recorder, which knows more, with the watchdog's time-outs."""
    found = {key: membership for draft in drafts for key, membership in draft.memberships.items()}
    for key, recorded in (entry for draft in drafts for entry in draft.recorded.items()):
        _add_time_outs(recorded, found[key].pending if key in found else ())
        found[key] = recorded
    for membership in found.values():
        if membership.issued is None:
            membership.issued = max((operation.seq for operation in membership.pending), default=0) or None
    return tuple(found.values())


def _add_time_outs(recorded: Membership, lines: tuple[Operation, ...]) -> None:
    """Mark as timed out the pending operations in `recorded` that the NCCL watchdog's log `lines` report.

    A report without a sequence number means the oldest operation.
    """
    for line in lines:
        same = (each for each in recorded.pending if line.seq in (0, each.seq) and (each.p2p or not line.p2p))
        if operation := next(same, None):
            operation.timed_out |= line.timed_out
            operation.quotes = line.quotes + operation.quotes


def _doubt_counts_of_transfers(processes: list[Process]) -> None:
    """Clear a rank's collective count if it lists no operations and may be counting its group's sends and receives."""
    memberships = [each for process in processes for each in process.memberships]
    with_transfers = {each.group for each in memberships if any(op.p2p for op in (*each.pending, *each.finished))}
    for each in memberships:
        if each.group in with_transfers and not (each.pending or each.finished):
            each.issued = None


def _separate_siblings(identities: list[list[ProcessDraft]]) -> None:
    """Split distinct process groups that log the same id (before torch 2.5), seen by two ranks sharing a group rank."""
    places = defaultdict(list)
    for draft in sorted((draft for drafts in identities for draft in drafts), key=lambda draft: draft.rank or 0):
        for key in draft.memberships.keys() & draft.members.keys() - {DEFAULT_GROUP}:
            places[key, draft.members[key]].append(draft)
    shared = Counter(key for (key, _), holders in places.items() if len(holders) > 1)
    for (key, _), holders in places.items():
        for index, draft in enumerate(holders if key in shared else (), 1):
            sibling = f"{key}/{index}"
            draft.memberships[sibling] = replace(draft.memberships.pop(key), group=sibling)


def _gpu_rounds(job: LoggedJob) -> list[tuple[Gpu, ...]]:
    """Return the nvidia-smi readings, oldest first, with those of all nodes merged into each."""
    merged: list[list[Gpu]] = [[] for _ in range(max(map(len, job.gpu_rounds.values()), default=0))]
    for label, rounds in job.gpu_rounds.items():
        for together, gpus in zip(reversed(merged), reversed(rounds), strict=False):
            for gpu in gpus.values():
                together.append(
                    replace(gpu, node=label, uuid=f"{label}/{gpu.uuid}") if len(job.gpu_rounds) > 1 else gpu
                )
    return [tuple(gpus) for gpus in merged]
