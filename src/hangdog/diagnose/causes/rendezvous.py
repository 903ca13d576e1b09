"""A group or the store waits for a rank that does not turn up."""

from collections import defaultdict

from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, Link
from ...model.threads import Call
from ..frames import short
from ..job import Actor, JobIndex
from ..names import at, place, reference
from ..proof.graph import Graph
from ..proof.waits.rendezvous import expected_ranks, joining
from .base import MOST_PROCESSES, blame
from .latecomers import LATE_FIX, unreported
from .mismatch import rank_condition


def finding(job: JobIndex, graph: Graph, roots: list[Actor]) -> Finding | None:
    waiting = [root for root in roots if graph.waits[root].kind == "rendezvous"]
    if not waiting:
        return None
    waiting = _in_agreement(waiting)
    first, call = waiting[0], graph.waits[waiting[0]].what
    who = name_ranks(root.process.rank for root in waiting if root.process.rank is not None)
    who = who if first.process.rank is not None else "the job"
    present = {root.process.rank for root in waiting}
    expected = expected_ranks(job, first)
    missing = [rank for rank in expected if rank not in present]
    elsewhere = [job.ranks[rank] for rank in missing if rank in job.ranks]
    unseen = [rank for rank in missing if rank not in job.ranks]
    locations = place(job, first.thread.stack, depth=2)
    locations += [each for process in elsewhere[:2] for each in place(job, job.main(process).thread.stack)]
    evidence = [f"rank {p.rank} {_whereabouts(job, p)}" for p in elsewhere[:3]]
    if unseen:
        evidence.insert(0, f"the world size is {len(expected)}, and no process was seen for {name_ranks(unseen)}")
        evidence += unreported(job)
    summary = f"{who} {'waits' if len(waiting) == 1 else 'wait'} "
    summary += f"in {call}" if joining(first) else f"for {call}"
    if call == "new_group":
        fix = (
            "call `new_group` on every rank, in the same order and with the same ranks, also on those not in the group."
        )
    elif not joining(first):
        fix = "make sure that some rank sets this key, under the same name, before it waits for the others."
    elif unseen and unreported(job):
        fix = LATE_FIX
    elif missing or not expected:
        fix = "start as many processes as the world size says, and check that the missing ones get as far as this call."
    else:
        fix = (
            "check that every rank is given the same place to meet (MASTER_ADDR and MASTER_PORT, or `init_method`), "
            "and that rank 0 is reachable there."
        )
    if missing and joining(first):
        summary += f" for {name_ranks(missing)}, which never joined"
    found = blame(
        job, "rendezvous-incomplete", summary, elsewhere, locations, evidence or ["every rank is waiting"], fix
    )
    found.ranks = missing
    if not missing and job.evidence.origin != "logs":  # nothing separates the ranks, so all are named
        found.ranks = sorted(rank for rank in present if rank is not None)
    if call == "new_group" and missing and (condition := rank_condition(job, first.thread.stack)):
        found.evidence.insert(0, f"The call on {who} is under a condition on the rank, at {short(condition)}.")
        found.processes = [reference(job, root.process) for root in waiting[:MOST_PROCESSES]]
        found.ranks = sorted(rank for rank in present if rank is not None)
    found.chain = (
        [Link(who, name_ranks(missing), call, "dead-end" if first in graph.stuck else "may-move")] if missing else []
    )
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
