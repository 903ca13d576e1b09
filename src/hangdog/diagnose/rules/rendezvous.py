"""A group or the store waits for a rank that does not turn up."""

from collections import defaultdict
from collections.abc import Iterator

from ...libraries import c10d
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, Link
from ...model.threads import Call
from ..job import Actor, JobIndex
from ..names import at, place, ranks_name, reference, short
from ..proof.waits.rendezvous import expected_ranks, joining
from .base import MOST_PROCESSES, Candidate, Tier, blame
from .latecomers import LATE_FIX, unreported
from .mismatch import rank_condition
from .scene import Scene


def group_incomplete(scene: Scene) -> Iterator[Candidate]:
    if not scene.joining:
        return
    job, waiting = scene.job, _in_agreement(scene.joining)
    first, call = waiting[0], joining(waiting[0])
    processes, what = [root.process for root in waiting], scene.graph.waits[first].what
    who = ranks_name(processes) if first.process.rank is not None else "the job"
    present = {process.rank for process in processes if process.rank is not None}
    expected = expected_ranks(job, first)
    missing = [rank for rank in expected if rank not in present]
    summary = f"{who} {'waits' if len(waiting) == 1 else 'wait'} {'in' if call else 'for'} {what}"
    summary += f" for {name_ranks(missing)}, which never joined" if missing and call else ""
    found = _finding(job, first, summary, missing, len(expected))
    if call == "new_group" and missing and (condition := rank_condition(job, first.thread.stack)):
        found.evidence.insert(0, f"The call on {who} is under a condition on the rank, at {short(condition)}.")
        found.ranks, found.processes = sorted(present), [reference(job, each) for each in processes[:MOST_PROCESSES]]
    elif not missing and not job.evidence.is_partial:  # all are seen and nothing separates them, so all are named
        found.ranks = sorted(present)
    if missing:
        found.chain = [Link(who, name_ranks(missing), what, "dead-end" if first in scene.graph.stuck else "may-move")]
    yield Candidate(Tier.CIRCUMSTANCE, found)


def _finding(job: JobIndex, first: Actor, summary: str, missing: list[int], size: int) -> Finding:
    """The finding against the missing ranks."""
    elsewhere = [job.ranks[rank] for rank in missing if rank in job.ranks]
    unseen = [rank for rank in missing if rank not in job.ranks]
    locations = place(job, first.thread.stack, depth=2)
    locations += [each for process in elsewhere[:2] for each in place(job, job.main(process).thread.stack)]
    evidence = [f"rank {p.rank} {_whereabouts(job, p)}" for p in elsewhere[:3]]
    if unseen:
        evidence = [
            f"the world size is {size}, and no process was seen for {name_ranks(unseen)}",
            *evidence,
            *unreported(job),
        ]
    if joining(first) == "new_group":
        fix = c10d.NEW_GROUP_FIX
    elif not joining(first):
        fix = "make sure that some rank sets this key, under the same name, before it waits for the others."
    elif unseen and unreported(job):
        fix = LATE_FIX
    elif missing or not size:
        fix = "start as many processes as the world size says, and check that the missing ones get as far as this call."
    else:
        fix = c10d.MEETING_PLACE_FIX
    found = blame(
        job, "rendezvous-incomplete", summary, elsewhere, locations, evidence or ["every rank is waiting"], fix
    )
    found.ranks = missing
    return found


def _in_agreement(waiting: list[Actor]) -> list[Actor]:
    """The most ranks that are making the same group. torch names a group by how many came before it."""
    making = defaultdict(list)
    for root in waiting:
        calls = (each for each in root.thread.subjects if isinstance(each, Call) and each.ordinal is not None)
        making[next(((call.ordinal, call.members) for call in calls), (0, ()))].append(root)
    return making[max(making, key=lambda group: (len(making[group]), group))]


def _whereabouts(job: JobIndex, process: Process) -> str:
    main = job.main(process)
    if process.exit:
        return "has ended"
    if joining(main) == "new_group":
        return "is making another group: it skipped an earlier `new_group`, or passes other ranks"
    return f"is elsewhere{at(main.thread.stack)}"
