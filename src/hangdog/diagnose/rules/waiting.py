"""Says where the job waits, when nothing that was seen explains why."""

import re
from collections.abc import Iterator

from ...libraries import c10d, message_of
from ...libraries.base import Meaning
from ...model.events import NcclTrouble, ProgressBar, StoreTimeout
from ...model.nodes import host_of, name_nodes
from ...model.ranks import name_ranks
from ...model.report import Link, ProcessRef
from ...model.units import duration
from ..wording.names import at, place, process_name, ranks_name
from .base import MOST_PROCESSES, Candidate, Tier, blame, from_events
from .context import RuleContext
from .events import other_ends

_SAME_ROOT_FIX = "check that every rank passes the same `src` or `dst`, and then the network between them."
_SAME_CALL_FIX = "no rank has diverged, so suspect the links between them: `hangdog doctor` checks a node."
LONG_WORK_FIX = (
    "do this work before the job or on every rank, or raise `timeout=` in `init_process_group` (`ddp_timeout` in the "
    "Hugging Face Trainer)."
)
SHORTEST_TIMEOUT_S = 600  # of torch's defaults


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
        if not (job.evidence.lists_processes or any(each.world_size for each in job.ranks.values())):
            summary = f"every rank that the log shows is in {what}, and it does not finish"
            evidence = [f"it shows {ranks_name(root.process for root in context.waiting)}, and not the world size"]
        if context.senders_ran_ahead:
            summary = f"{what} does not reach {call.who}, though the others have sent their part"
        is_rooted = call.wait.operation and call.wait.operation.name in c10d.ROOTED
        fix = _SAME_ROOT_FIX if is_rooted and job.evidence.has_clock else context.next_step(_SAME_CALL_FIX)
    elif silent:
        summary, evidence = f"{call.who} cannot finish {what} without {who}", [f"nothing shows where {who} stopped"]
        fix = f"find what {who} did last, in that node's output. Failing that, {context.next_step()}"
        if nodes:
            evidence.append(f"{name_nodes(nodes)} does not answer: it is down, frozen or unwatched")
            fix = f"check that the node is up. If it is, {context.next_step()}"
    else:
        summary = f"{call.who} waited in {what}, and nothing shows where the other ranks were"
        evidence, fix = ["a rank that waits is a victim"], context.next_step()
    culprits = [job.ranks[rank] for rank in silent if rank in job.ranks]
    found = blame(job, "unknown", summary, culprits, place(job, call.stack, depth=2), evidence, fix)
    if silent:
        found.processes += [ProcessRef(host_of(node), None, None) for node in nodes[:MOST_PROCESSES]]
        found.ranks, found.chain = silent, [Link(call.who, who, call.what, "may-move")]
    yield Candidate(Tier.POSITION, found)


def still_at_work(context: RuleContext) -> Iterator[Candidate]:
    """Report a progress bar that ran for as long as the ranks waited, so that the missing rank was only slow."""
    ending, bars = context.ending, context.events(ProgressBar)
    if not (ending.timed_out and bars) or context.in_one_call or bars[-1].full:
        return
    bar, timeout_s = bars[-1], _timeout_s(context)
    if bar.may_be_training:  # It is the missing rank's own only if it began when the others began to wait.
        fits = abs(bar.elapsed_s - timeout_s) < timeout_s / 50 and not re.search("(?i)train|epoch", bar.title)
    else:
        fits = sum(each.elapsed_s for each in bars if not each.may_be_training) > timeout_s * 0.8
    if fits:
        named = [rank for each in context.events(StoreTimeout) for rank in each.ranks]
        ranks = [bar.rank] if bar.rank is not None else named or context.silent
        who = name_ranks(ranks) if len(set(ranks)) == 1 else "a rank"
        summary = f"{who} was still at work when the others' wait timed out after {duration(timeout_s)}"
        title = f' "{bar.title}"' if bar.title else ""
        evidence = [f"the progress bar{title} had run for {duration(bar.elapsed_s)}, and was not full"]
        yield Candidate(Tier.CIRCUMSTANCE, from_events("unknown", summary, [bar], evidence, LONG_WORK_FIX, ranks))


def _timeout_s(context: RuleContext) -> float:
    """Return the time-out that the ranks' wait ran into, as the log gives it."""
    limits = [each.wait.operation.timeout_s for each in context.calls if each.wait.operation]
    told = (c10d.TIMEOUT_MS.search(error.message) for _, error in context.ending.victims)
    return next(filter(None, [*limits, *(int(each[1]) / 1000 for each in told if each)]), SHORTEST_TIMEOUT_S)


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
        context.next_step(),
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
