"""Where the job waits, when nothing that was seen explains it."""

from collections.abc import Iterator

from ...libraries import message_of
from ...libraries.base import Meaning
from ...model.events import Absent, NcclTrouble
from ...model.nodes import host_of, name_nodes
from ...model.ranks import name_ranks
from ...model.report import Link, ProcessRef
from ..wording.names import at, place, process_name, ranks_name
from .base import MOST_PROCESSES, WHILE_IT_HANGS, Candidate, Tier, blame, from_events
from .context import RuleContext


def peer_gone(context: RuleContext) -> Iterator[Candidate]:
    """A rank's peer has gone, and only that rank tells of it."""
    for process, error in context.lost_a_peer[:1]:
        job, silent = context.job, context.silent if context.one_absence_explains else []
        who = (
            ranks_name(each for each, _ in context.lost_a_peer)
            if process.rank is not None
            else process_name(job, process)
        )
        summary = f"{who} lost the connection to a peer, and nothing shows whether it died or the network failed"
        summary = f"{name_ranks(silent)} went away, and nothing shows why" if silent else summary
        peers = sorted({each.peer for each in context.events(NcclTrouble) if each.kind == "peer-closed"} - {""})
        evidence = [f"{process_name(job, process)} is a victim: it raised {error.text}"]
        evidence += [f"at the other end: {', '.join(peers[:4])}"] if peers else []
        fix = "give `hangdog explain` the logs of all ranks, and that node's `dmesg -T`."
        found = blame(job, "rank-exited" if silent else "unknown", summary, [], place(job, error.stack), evidence, fix)
        found.ranks, found.quotes = silent, list(error.quotes)
        yield Candidate(Tier.CIRCUMSTANCE if silent else Tier.POSITION, found)


def ranks_unseen(context: RuleContext) -> Iterator[Candidate]:
    """Ranks wait in a collective for others, of which nothing was seen."""
    if not context.only_waits or not context.one_absence_explains:
        return
    job, call, silent = context.job, context.calls[-1], context.silent
    here, who, nodes = place(job, call.stack, depth=2), name_ranks(silent), job.now.silent_nodes
    if not silent:
        summary = f"{call.who} waited in {call.what}{at(call.stack)}, and nothing shows where the other ranks were"
        found = blame(job, "unknown", summary, [], here, ["a rank that waits is a victim"], WHILE_IT_HANGS)
        yield Candidate(Tier.POSITION, found)
        return
    summary = f"{call.who} cannot finish {call.what}{at(call.stack)} without {who}"
    evidence = [f"nothing shows where {who} stopped"]
    fix = f"collect the stacks of {who} and of the loader workers there: `hangdog attach PID` on that node."
    if nodes:
        evidence.append(f"{name_nodes(nodes)} does not answer: it is down, frozen or unwatched")
        fix = "check that the node is up. If it is, `hangdog attach PID` there shows where its ranks are."
    found = blame(job, "unknown", summary, [job.ranks[r] for r in silent if r in job.ranks], here, evidence, fix)
    found.processes += [ProcessRef(host_of(node), None, None) for node in nodes[:MOST_PROCESSES]]
    found.ranks, found.chain = silent, [Link(call.who, who, call.what, "may-move")]
    yield Candidate(Tier.POSITION, found)


def all_in_one_call(context: RuleContext) -> Iterator[Candidate]:
    if context.in_one_call:
        job, call = (
            context.job,
            min(context.calls, key=lambda each: each.wait.operation.seq if each.wait.operation else 0),
        )
        summary = f"all ranks are in {call.what}{at(call.stack)}, and it does not finish"
        if context.senders_ran_ahead:
            summary = f"{call.what}{at(call.stack)} does not reach {call.who}, though the others have sent their part"
        fix = context.next_step(
            "check that every rank passes the same `src` or `dst`, and then the network between them."
        )
        here = place(job, call.stack, depth=2)
        yield Candidate(Tier.POSITION, blame(job, "unknown", summary, [], here, ["no rank is missing from it"], fix))


def gave_up(context: RuleContext) -> Iterator[Candidate]:
    """A process raised because its wait ran out, and nothing shows what kept the other side."""
    job = context.job
    for process, error in [pair for pair in context.ending.victims if not message_of(pair[1], Meaning.RELAYED)][:1]:
        summary = (
            f"{process_name(job, process)} gave up waiting{at(error.stack)}, and nothing shows what kept the other side"
        )
        found = blame(job, "unknown", summary, [], place(job, error.stack), [f"it raised {error.text}"], WHILE_IT_HANGS)
        found.quotes = list(error.quotes)
        yield Candidate(Tier.POSITION, found)


def named_absent(context: RuleContext) -> Iterator[Candidate]:
    if told := context.events(Absent):
        ranks = {rank for each in told for rank in each.ranks}
        summary = f"{name_ranks(ranks)} did not come to a call that the others made"
        evidence = [f"torch itself names {name_ranks(ranks)}"]
        yield Candidate(Tier.POSITION, from_events("unknown", summary, told, evidence, WHILE_IT_HANGS, ranks))
