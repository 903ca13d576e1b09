"""Finds mismatched calls and dead transports in NCCL's own log lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ...libraries.c10d import SAME_CALLS_FIX
from ...libraries.nccl import transport_fix
from ...libraries.nvidia import NO_P2P
from ...model.collectives import Operation
from ...model.events import NcclCall, NcclInit, NcclTransport
from .base import Candidate, Tier, from_events
from .context import RuleContext
from .gpu_faults import as_fix


def _oldest_pending(context: RuleContext) -> list[Operation]:
    """Return each rank's oldest unfinished operation in each of its groups."""
    return [each.pending[0] for process in context.job.ranks.values() for each in process.memberships if each.pending]


def different_calls(context: RuleContext) -> Iterator[Candidate]:
    """Report the first sequence number under which NCCL has logged different calls on different ranks."""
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
    """Return the logged calls on the communicator of all ranks. Only that one can be matched between processes."""
    calls = context.events(NcclCall)
    sizes = [*(each.size for each in calls), *(p.world_size or 0 for p in context.job.ranks.values() if calls)]
    world = max(sizes, default=0)
    calls = [each for each in calls if each.size == world]
    members = {(each.node, each.pid) for each in calls}
    sole = len(members) <= world and len({(each.node, each.pid, each.handle) for each in calls}) == len(members)
    return calls if sole else []


def first_collective(context: RuleContext) -> Iterator[Candidate]:
    """Report ranks that all timed out in their very first collective, so that the transport never worked."""
    transports = context.events(NcclTransport)
    pending = _oldest_pending(context) if transports and not context.not_in_collective else []
    first = (1,) if context.job.steps else (0, 1)  # old watchdogs print no number
    agreed = len({(op.seq, op.name, op.sizes, op.timed_out) for op in pending}) == 1
    if not agreed or len(pending) != len(context.job.ranks) or pending[0].seq not in first or not pending[0].timed_out:
        return
    evidence = [f"every rank timed out in the same {pending[0].name}, its first"]
    done = [each for each in context.events(NcclInit) if each.state == "complete"][:1]
    sizes = [each.size for each in context.events(NcclInit)]
    if remote := next((each for each in transports if each.kind.startswith("NET")), None):
        summary = f"NCCL was set up, but no data has ever crossed {remote.kind}"
        hosts = {each.node for each in transports}
        on_one_host = len(hosts) == 1 and len({each.pid for each in transports}) >= max(len(pending), *sizes, 2)
        fix = transport_fix(remote.kind, on_one_host)
        yield Candidate(Tier.CIRCUMSTANCE, from_events("network-unreachable", summary, [remote, *done], evidence, fix))
    elif direct := next((each for each in transports if each.kind == "P2P"), None):
        summary = "NCCL was set up, but no data has ever crossed the direct path between the GPUs"
        yield Candidate(Tier.CIRCUMSTANCE, from_events("gpu-stuck", summary, [direct, *done], evidence, as_fix(NO_P2P)))
