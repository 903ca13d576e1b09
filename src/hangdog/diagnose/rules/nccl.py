"""NCCL's own word on what failed beneath a collective."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ...libraries.c10d import SAME_CALLS_FIX
from ...libraries.nccl import INTERFACE_FIX, TROUBLES
from ...libraries.nvidia import NO_P2P
from ...model.collectives import Operation
from ...model.events import NcclCall, NcclInit, NcclTransport, NcclTrouble
from .base import WHILE_IT_HANGS, Candidate, Tier, from_events
from .context import RuleContext
from .gpu_faults import as_fix


def _oldest_pending(context: RuleContext) -> list[Operation]:
    """Of each rank, in each of its groups."""
    return [each.pending[0] for process in context.job.ranks.values() for each in process.memberships if each.pending]


def trouble(context: RuleContext) -> Iterator[Candidate]:
    """An error of NCCL's from before the time-outs. Ranks that abort break their connections too."""
    troubles = [each for each in context.events(NcclTrouble) if each.kind in TROUBLES]
    troubles = [each for each in troubles if each.time < context.ending.first_timeout]
    if not troubles:
        return
    first = min(troubles, key=lambda each: list(TROUBLES).index(each.kind))
    cause, summary, fix = TROUBLES[first.kind]
    alike = [each for each in troubles if each.kind == first.kind]
    peers = sorted({each.peer for each in alike} - {""})
    where = f"it was reported on {first.node}" if first.node else "it was NCCL that reported it"
    evidence = [where, f"at the other end: {', '.join(peers[:4])}" if peers else None]
    ranks = [each.rank for each in alike if cause == "resource-exhausted"]
    yield Candidate(Tier.FAILURE, from_events(cause, summary, alike, evidence, fix, ranks))


def different_calls(context: RuleContext) -> Iterator[Candidate]:
    """The first number under which NCCL has logged different calls."""
    by_number = defaultdict(list)
    for call in _calls_of_all_ranks(context):
        by_number[call.seq].append(call)
    for seq, made in sorted(by_number.items()):
        kinds = Counter((each.name, each.count) for each in made).most_common()
        if len(kinds) > 1:
            odd = [each for each in made if (each.name, each.count) != kinds[0][0]]
            shown = [odd[0], next(each for each in made if (each.name, each.count) == kinds[0][0])]
            told = [f"{each.name} of {each.count} elements" for each in shown]
            summary = f"collective #{seq} is {told[0]} on some ranks, and {told[1]} on others"
            ranks = (each.rank for each in (odd if kinds[0][1] > kinds[1][1] else made))
            evidence = ["NCCL pairs calls up by their order"]
            found = from_events("collective-mismatch", summary, shown, evidence, SAME_CALLS_FIX, ranks)
            yield Candidate(Tier.DISAGREEMENT, found)
            return


def _calls_of_all_ranks(context: RuleContext) -> list[NcclCall]:
    """Those on a process's sole communicator of all ranks: only that is known to be the same one as another's."""
    calls = context.events(NcclCall)
    sizes = [*(each.size for each in calls), *(p.world_size or 0 for p in context.job.ranks.values() if calls)]
    world = max(sizes, default=0)
    calls = [each for each in calls if each.size == world]
    members = {(each.node, each.pid) for each in calls}
    sole = len(members) <= world and len({(each.node, each.pid, each.handle) for each in calls}) == len(members)
    return calls if sole else []


def watchdog_stuck(context: RuleContext) -> Iterator[Candidate]:
    stuck = [each for each in context.events(NcclTrouble) if each.kind == "watchdog-stuck"]
    if stuck and not _oldest_pending(context):
        summary = "torch's NCCL watchdog itself stopped, as it does behind a CUDA call that never returns"
        yield Candidate(
            Tier.POSITION, from_events("unknown", summary, stuck, ["it names no collective"], WHILE_IT_HANGS)
        )


def first_collective(context: RuleContext) -> Iterator[Candidate]:
    """All ranks agree on their very first collective, and it does not finish: the path between them never worked."""
    transports = context.events(NcclTransport)
    pending = _oldest_pending(context) if transports and not context.not_in_collective else []
    first = (1,) if context.job.steps else (0, 1)  # old watchdogs print no number
    agreed = len({(op.seq, op.name, op.sizes, op.timed_out) for op in pending}) == 1
    if not agreed or len(pending) != len(context.job.ranks) or pending[0].seq not in first or not pending[0].timed_out:
        return
    evidence = [f"every rank timed out in the same {pending[0].name}, its first"]
    done = [each for each in context.events(NcclInit) if each.state == "complete"][:1]
    if remote := next((each for each in transports if each.kind.startswith("NET")), None):
        summary = f"NCCL was set up, but no data has ever crossed {remote.kind}"
        yield Candidate(
            Tier.CIRCUMSTANCE, from_events("network-unreachable", summary, [remote, *done], evidence, INTERFACE_FIX)
        )
    elif direct := next((each for each in transports if each.kind == "P2P"), None):
        summary = "NCCL was set up, but no data has ever crossed the direct path between the GPUs"
        yield Candidate(Tier.CIRCUMSTANCE, from_events("gpu-stuck", summary, [direct, *done], evidence, as_fix(NO_P2P)))
