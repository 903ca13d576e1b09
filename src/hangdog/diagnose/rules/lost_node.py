"""Finds a node that is lost: hangdog no longer answers there, and the job's own connections to it have ended."""

import signal
from collections.abc import Iterator

from ...model.nodes import host_of, name_nodes
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import ProcessRef
from ..job import JobIndex
from ..wording.names import place, ranks_name
from .base import MOST_PROCESSES, Candidate, Tier, blame
from .context import RuleContext
from .faults import kind_of

CHECK_FIX = "check that the node is up."
FIX = "look for a reboot, an eviction or a hardware fault in the scheduler's events and that node's `dmesg -T`."


def lost_node(context: RuleContext) -> Iterator[Candidate]:
    """Report silent nodes as the cause of a crash, unless a rank that is seen has failed by itself."""
    job, victims = context.job, context.ending.victims
    has_crashed = job.evidence.exit_status is not None or any(
        each.exit and each.exit.code for each in job.ranks.values()
    )
    if not (job.now.silent_nodes and has_crashed) or context.ending.timed_out:
        return
    missing, spared = _missing_ranks(job), {id(process) for process, _ in victims}
    sees_all = not missing and any(each.world_size for each in job.ranks.values())
    if sees_all or any(_has_failed(each) for each in job.ranks.values() if id(each) not in spared):
        return
    hosts = sorted(set(map(host_of, job.now.silent_nodes)))
    summary = f"the job has lost {name_nodes(hosts)}" + (f", with {name_ranks(missing)}" if missing else "")
    evidence = ["no answer comes from hangdog there"]
    if closed := [process for process, _ in context.lost_a_peer]:
        evidence.append(
            f"connections of {ranks_name(closed)} were closed from the far side. A dead link would not do that, "
            "so the processes there were killed, or the machine was shut down"
        )
    stacks = (error.stack for _, error in victims[:1])
    found = blame(job, "rank-exited", summary, [], [at for each in stacks for at in place(job, each)], evidence, FIX)
    found.ranks, found.processes = missing, _hosts(job)
    yield Candidate(Tier.FAILURE, found, explains=tuple(kind_of(each) for each in job.ranks.values() if each.exit))


def silent_peer(context: RuleContext) -> Iterator[Candidate]:
    """Name the silent nodes where a GPU spins. A wait for their ranks explains that better than a stuck kernel."""
    job = context.job
    waiting = [root for root in job.roots if any(each.load == "spinning" for each in context.devices_of(root.process))]
    if job.now.silent_nodes and waiting and (missing := _missing_ranks(job)):
        summary = f"{ranks_name(each.process for each in waiting)} may be waiting on a GPU for {name_ranks(missing)}"
        evidence = [f"no answer comes from {name_nodes(job.now.silent_nodes)}: it is down, frozen or unwatched"]
        found = blame(job, "unknown", summary, [], place(job, waiting[0].thread.stack), evidence, CHECK_FIX)
        found.ranks, found.processes = missing, _hosts(job)
        yield Candidate(Tier.CIRCUMSTANCE, found)


def _missing_ranks(job: JobIndex) -> list[int]:
    world = max((each.world_size or 0 for each in job.ranks.values()), default=0)
    return sorted(set(range(world)).difference(*(each.ranks for each in job.ranks.values())))


def _hosts(job: JobIndex) -> list[ProcessRef]:
    return [ProcessRef(host, None, None) for host in sorted(set(map(host_of, job.now.silent_nodes)))[:MOST_PROCESSES]]


def _has_failed(process: Process) -> bool:
    """Return whether a rank has raised or died. NCCL aborts one that loses a peer, and its launcher may send TERM."""
    code = process.exit.code if process.exit else None
    return any(error.kind == "uncaught" for error in process.errors) or (code or 0) not in (
        0,
        -signal.SIGTERM,
        -signal.SIGABRT,
    )
