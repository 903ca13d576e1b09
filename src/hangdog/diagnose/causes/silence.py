"""Ranks wait in a collective, and nothing seen on the others explains it: they are unseen, or all are in it."""

from ...model.nodes import host_of, name_nodes
from ...model.ranks import name_ranks
from ...model.report import Finding, Link, ProcessRef
from ..job import Actor, JobIndex
from ..names import at, place, thread_name
from ..proof.graph import Graph
from ..proof.waits.collectives import called
from .base import MOST_PROCESSES, WHILE_IT_HANGS, blame
from .mismatch import Camp, camps_of


def finding(job: JobIndex, graph: Graph, roots: list[Actor], awaited: set[int]) -> Finding | None:
    camps = camps_of(graph, roots)
    if not camps:
        summary = "no process of the job could be looked at"
        return blame(job, "unknown", summary, [], [], [summary], "collect stacks with `py-spy dump --pid PID`.")
    camp, present = camps[-1], {root.process.rank for root in roots}
    unseen = sorted(awaited - present)
    here = place(job, camp.stack, depth=2)
    if job.evidence.origin == "logs":
        unseen = _really_silent(job, camps, unseen)
        if (awaited - present or len(present) == 1) and not unseen and _could_all_be_right(camps):
            summary = f"{camp.who} waited in {camp.what}{at(camp.stack)}, and nothing shows where the other ranks were"
            return blame(job, "unknown", summary, [], here, ["a rank that waits is a victim"], WHILE_IT_HANGS)
    if unseen and _could_all_be_right(camps):
        summary = f"{camp.who} cannot finish {camp.what}{at(camp.stack)} without {name_ranks(unseen)}"
        evidence = [f"nothing shows where {name_ranks(unseen)} stopped"]
        fix = (
            f"collect the stacks of {name_ranks(unseen)} and of the loader workers there: `hangdog attach PID` on "
            "that node."
        )
        if job.now.silent_nodes:
            evidence.append(f"{name_nodes(job.now.silent_nodes)} does not answer: it is down, frozen or unwatched")
            fix = "check that the node is up. If it is, `hangdog attach PID` there shows where its ranks are."
        found = blame(job, "unknown", summary, [job.ranks[r] for r in unseen if r in job.ranks], here, evidence, fix)
        found.processes += [ProcessRef(host_of(node), None, None) for node in job.now.silent_nodes[:MOST_PROCESSES]]
        found.ranks, found.chain = unseen, [Link(camp.who, name_ranks(unseen), camp.what, "may-move")]
        return found
    if awaited or len(camps) > 1:
        return None
    if rivals := _rival_threads(job, camp):
        summary = f"two threads are in collectives at once on {camp.who}, so ranks can issue them in different orders"
        evidence = [f"the main thread is in {camp.what}, and {thread_name(job, rivals[0])} in another"]
        fix = "give the background thread a process group of its own, or wait for it before the next collective."
        return blame(job, "collective-mismatch", summary, camp.processes, here, evidence, fix)
    summary = f"all ranks are in {camp.what}{at(camp.stack)}, and it does not finish"
    fix = "check that every rank passes the same `src` or `dst`, and then the network between them."
    return blame(job, "unknown", summary, [], here, ["no rank is missing from it"], fix)


def _could_all_be_right(camps: list[Camp]) -> bool:
    """One silent rank stops each of its groups. But two calls under one number in one group cannot both be right."""
    operations = [(camp.wait.group, camp.wait.operation) for camp in camps]
    slots = {(group, operation.seq) for group, operation in operations if operation and operation.seq}
    return len(camps) == 1 or len(slots) == len(camps)


def _really_silent(job: JobIndex, camps: list[Camp], unseen: list[int]) -> list[int]:
    """A log may hold only some ranks' lines, so having none in it counts against a few ranks, but not against most."""
    if answered := [rank for rank in unseen if rank in job.ranks and job.ranks[rank].memberships]:
        return answered
    waiting = [root for camp in camps for root in camp.roots]
    # mp.spawn shows the exception of one rank and no other, while the watchdog speaks on each.
    by_watchdog = any(camp.wait.operation and camp.wait.operation.seq for camp in camps)
    partial = any("sample" in gap or "folded" in gap for gap in job.now.gaps)
    return unseen if not partial and len(unseen) <= len(waiting) and (by_watchdog or len(job.ranks) > 1) else []


def _rival_threads(job: JobIndex, camp: Camp) -> list[Actor]:
    """Without a recorder, nothing shows that their calls are on different groups."""
    if camp.wait.operation and camp.wait.operation.seq:
        return []
    return [each for process in camp.processes for each in job.active(process)[1:] if called(each.thread.stack)]
