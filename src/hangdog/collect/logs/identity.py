"""Works out which of the names in a log (ranks, pids, streams) are one process."""

import signal
from collections import defaultdict
from collections.abc import Hashable

from ...libraries import cpython
from ...model.events import TaskExit
from ...model.processes import Error, Exit
from .job import MOST_RANKS, LoggedJob, ProcessDraft
from .lines import Stream


def identify(job: LoggedJob) -> list[list[ProcessDraft]]:
    """Group the partial process records parsed from a log by the process that they describe, and set their ranks."""
    drafts = [*job.named.values(), *job.nameless.values()]
    for draft in drafts:
        if 0 < draft.communicator < (job.world_size or 0):
            draft.rank = None  # it was only seen in a sub-group
    _rank_pids(drafts)
    _rank_workers(job, {draft.rank for draft in drafts if draft.rank is not None})
    _rank_pids(drafts)
    ranks = _stream_ranks(job, drafts)
    for draft in drafts:
        if draft.stream and draft.rank is None:
            draft.rank = ranks.get(draft.stream)
    drafts += _task_exits(job, drafts, ranks)
    _rank_failures(job, drafts)
    for draft in drafts:
        if (draft.rank or 0) >= MOST_RANKS:  # a damaged line, which would stand for as many silent ranks
            draft.rank = None
    return _grouped(drafts)


def _grouped(drafts: list[ProcessDraft]) -> list[list[ProcessDraft]]:
    nodes = defaultdict(set)
    for draft in drafts:
        if draft.pid is not None and draft.node:
            nodes[draft.pid].add(draft.node)
    same: dict[Hashable, list[ProcessDraft]] = defaultdict(list)
    for draft in drafts:
        if draft.rank is not None:
            same[draft.rank].append(draft)
        elif draft.pid is not None:
            same[draft.pid, draft.node if len(nodes[draft.pid]) > 1 else ""].append(draft)
        else:
            same[draft].append(draft)
    return list(same.values())


def _rank_pids(drafts: list[ProcessDraft]) -> None:
    """Copy a known rank to all the process records with the same pid, unless that pid occurs on several nodes."""
    by_pid = defaultdict(list)
    for draft in drafts:
        if draft.pid is not None:
            by_pid[draft.pid].append(draft)
    for same in by_pid.values():
        ranks = {draft.rank for draft in same} - {None}
        if len(ranks) == 1 and len({draft.node.partition(".")[0] for draft in same} - {""}) <= 1:
            for draft in same:
                (draft.rank,) = ranks


def _rank_workers(job: LoggedJob, seen: set[int]) -> None:
    """Set the global ranks of torchrun's workers to their local ranks where those are equal, as on the first node."""
    if len(job.launchers) != 1:
        return
    (launcher,) = job.launchers.values()
    pids, local = sorted(launcher.pids), launcher.local_ranks
    if any(launcher.pids[pid].rank not in (None, rank) for pid, rank in local.items() if pid in launcher.pids):
        return
    if seen and min(seen) >= len(pids) and not seen & set(local.values()):
        return
    # Workers are started in the order of their ranks, so where all are listed their pids are in that order too.
    in_order = dict(zip(pids, range(len(pids)), strict=True))
    everyone = len(pids) >= max(job.world_size or 0, max(seen, default=0) + 1)
    agrees = all(launcher.pids[pid].rank in (None, rank) for pid, rank in in_order.items())
    for pid, rank in (in_order if everyone and agrees and local.items() <= in_order.items() else local).items():
        if pid in launcher.pids:
            launcher.pids[pid].rank = rank


def _rank_failures(job: LoggedJob, drafts: list[ProcessDraft]) -> None:
    """Attribute identical tracebacks with no rank prefix (before torch 2.2) to the ranks not yet accounted for."""
    own = [draft for draft in drafts if not draft.child and not draft.name]
    if _failed_by_themselves(own) and not any(map(_fatal, own)):
        # A spawned process that fails before it has read its task does not show whether it was to be a rank.
        for draft in filter(_failed_to_start, drafts):
            draft.child, draft.parent = False, None
            own.append(draft)
    unnamed = [(draft, error) for draft in own if draft.rank is None and (error := _fatal(draft))]
    if len({error.gist for _, error in unnamed}) != 1:
        return
    told = {draft.rank for draft in own if _fatal(draft) or draft.memberships}
    workers = sum(len(launcher.pids) for launcher in job.launchers.values())
    left = [rank for rank in range(max(job.world_size or 0, workers)) if rank not in told]
    if len(left) > len(unnamed) or (len(left) < 2 and told == {None}):
        left = sorted(_failed_by_themselves(own) - told)
    for (draft, _), rank in zip(unnamed, left, strict=False):
        draft.rank = rank


def _fatal(draft: ProcessDraft) -> Error | None:
    return next((error for error in reversed(draft.errors) if error.kind == "uncaught"), None)


def _failed_to_start(draft: ProcessDraft) -> bool:
    error = _fatal(draft)
    return bool(draft.child and error and not cpython.PROCESS_START.on(error.stack))


def _failed_by_themselves(drafts: list[ProcessDraft]) -> set[int]:
    """Return the ranks that exited with status 1, as after a Python exception, and were not told to stop."""
    exits = [(draft.rank, end) for draft in drafts for end in draft.exits if draft.rank is not None]
    return {rank for rank, end in exits if end.code == 1} - {rank for rank, end in exits if end.asked}


def _stream_ranks(job: LoggedJob, drafts: list[ProcessDraft]) -> dict[Stream, int]:
    """Map each log stream (a file and line prefix) to the single rank that wrote it, where that can be told."""
    heard = {stream: rank for stream, rank in job.stream_ranks.items() if rank is not None}
    ranks = heard if len(heard) == len(job.stream_ranks) and len(set(heard.values())) > 1 else {}
    for draft in drafts:
        stream = draft.stream
        if stream and stream.hint is not None and (rank := job.stream_ranks.get(stream, stream.hint)) is not None:
            ranks.setdefault(stream, rank)
    return ranks


def _task_exits(job: LoggedJob, drafts: list[ProcessDraft], ranks: dict[Stream, int]) -> list[ProcessDraft]:
    """Return a process record for each task exit that srun logged, if its tasks are ranks and not nodes' launchers."""
    exits = [event for event, _ in job.events.get(TaskExit, {}).values() if isinstance(event, TaskExit)]
    labels = {stream.label: rank for stream, rank in ranks.items() if stream.label.isdecimal()}
    if not (all(label == str(rank) for label, rank in labels.items()) if labels else _are_ranks(job, drafts, exits)):
        return []
    ended = {}
    for event in exits:
        code = -signal.SIGKILL if event.out_of_memory else event.code
        for task in event.tasks:
            ending = Exit(code, asked=code == -signal.SIGTERM, quotes=event.quotes)
            ended[task] = ProcessDraft(rank=task, exits=[ending])
    return list(ended.values())


def _are_ranks(job: LoggedJob, drafts: list[ProcessDraft], exits: list[TaskExit]) -> bool:
    """Return whether srun's tasks are ranks: several share a node, or they are just the ranks that did not wait."""
    if job.launchers or job.summarised:
        return False
    nodes = {task: each.node for each in exits for task in each.tasks}
    waiting = {draft.rank for draft in drafts if draft.rank is not None and (draft.memberships or draft.errors)}
    everyone = set(range(max(job.world_size or 0, max(waiting, default=0) + 1)))
    fill_the_gaps = len(everyone) > 1 and everyone <= nodes.keys() | waiting and bool(nodes.keys() - waiting)
    return len(set(nodes.values())) < len(nodes) or fill_the_gaps
