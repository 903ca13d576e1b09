"""Says where the job waits, when nothing that was seen explains why."""

from collections.abc import Iterator

from ...libraries import message_of
from ...libraries.base import Meaning
from ...model.events import NcclTrouble
from ...model.nodes import host_of, name_nodes
from ...model.ranks import name_ranks
from ...model.report import Link, ProcessRef
from ..wording.names import at, place, process_name, ranks_name
from .base import MOST_PROCESSES, WHILE_IT_HANGS, Candidate, Tier, blame
from .context import RuleContext
from .events import other_ends

_SAME_ROOT_FIX = "check that every rank passes the same `src` or `dst`, and then the network between them."


def in_collective(context: RuleContext) -> Iterator[Candidate]:
    """Say which collective the ranks wait in, where all are in the same one or the missing ranks were not seen."""
    if not context.only_waits or context.calls_mismatch:
        return
    job, call = context.job, context.calls[-1]
    if context.in_one_call:
        call = min(context.calls, key=lambda each: each.wait.operation.seq if each.wait.operation else 0)
    silent, nodes = [] if context.in_one_call else context.silent, job.now.silent_nodes
    who, what = name_ranks(silent), f"{call.what}{at(call.stack)}"
    if context.in_one_call:
        summary, evidence = f"all ranks are in {what}, and it does not finish", ["no rank is missing from it"]
        if context.senders_ran_ahead:
            summary = f"{what} does not reach {call.who}, though the others have sent their part"
        fix = context.next_step(_SAME_ROOT_FIX)
    elif silent:
        summary, evidence = f"{call.who} cannot finish {what} without {who}", [f"nothing shows where {who} stopped"]
        fix = f"collect the stacks of {who} and of the loader workers there: `hangdog attach PID` on that node."
        if nodes:
            evidence.append(f"{name_nodes(nodes)} does not answer: it is down, frozen or unwatched")
            fix = "check that the node is up. If it is, `hangdog attach PID` there shows where its ranks are."
    else:
        summary = f"{call.who} waited in {what}, and nothing shows where the other ranks were"
        evidence, fix = ["a rank that waits is a victim"], WHILE_IT_HANGS
    culprits = [job.ranks[rank] for rank in silent if rank in job.ranks]
    found = blame(job, "unknown", summary, culprits, place(job, call.stack, depth=2), evidence, fix)
    if silent:
        found.processes += [ProcessRef(host_of(node), None, None) for node in nodes[:MOST_PROCESSES]]
        found.ranks, found.chain = silent, [Link(call.who, who, call.what, "may-move")]
    yield Candidate(Tier.POSITION, found)


def only_victims(context: RuleContext) -> Iterator[Candidate]:
    """Report a process that raised because its peer went away or kept it waiting, where nothing shows why."""
    job, lost = context.job, context.lost_a_peer
    gave_up = [pair for pair in context.ending.victims if not message_of(pair[1], Meaning.RELAYED)]
    if not lost and (not gave_up or context.only_waits or context.not_in_collective):
        return  # Where the ranks are known to wait, that says more than a time-out does.
    process, error = (lost or gave_up)[0]
    name, silent = process_name(job, process), context.silent if lost and context.one_absence_explains else []
    summary, fix = (
        f"{name} gave up waiting{at(error.stack)}, and nothing shows what kept the other side",
        WHILE_IT_HANGS,
    )
    if lost:
        who = name if process.rank is None else ranks_name(each for each, _ in lost)
        summary = f"{who} lost the connection to a peer, and nothing shows whether it died or the network failed"
        summary = f"{name_ranks(silent)} went away, and nothing shows why" if silent else summary
        fix = "give `hangdog explain` the logs of all ranks, and that node's `dmesg -T`."
    closed = [each for each in context.events(NcclTrouble) if lost and each.kind == "peer-closed"]
    evidence = [f"{name} is a victim: it raised {error.text}", other_ends(closed)]
    found = blame(job, "rank-exited" if silent else "unknown", summary, [], place(job, error.stack), evidence, fix)
    found.ranks, found.quotes = silent, list(error.quotes)
    yield Candidate(Tier.CIRCUMSTANCE if silent else Tier.POSITION, found)
