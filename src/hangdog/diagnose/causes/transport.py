"""NCCL's own word on what failed beneath a collective."""

from collections import Counter, defaultdict

from ...libraries.nvidia import NO_P2P
from ...model.causes import Cause
from ...model.events import NcclCall, NcclInit, NcclTransport, NcclTrouble, NcclTroubleKind
from ...model.report import Finding
from ..job import JobIndex
from .base import SHARED_MEMORY_FIX, WHILE_IT_HANGS, quoting
from .gpu_faults import as_fix

INTERFACE_FIX = (
    "name the interface that the nodes share in `NCCL_SOCKET_IFNAME`, and let the firewall pass all ports between them."
)
_MEANINGS: dict[NcclTroubleKind, tuple[Cause, str, str]] = {
    "shared-memory": ("resource-exhausted", "NCCL ran out of shared memory", SHARED_MEMORY_FIX),
    "locked-memory": (
        "resource-exhausted",
        "NCCL could not lock memory for InfiniBand",
        "raise the limit inside the job: `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`.",
    ),
    "gpu-memory": ("resource-exhausted", "NCCL ran out of GPU memory", "leave it some room: use a smaller batch."),
    "duplicate-gpu": (
        "rendezvous-incomplete",
        "two ranks use the same GPU, so NCCL cannot form the group",
        "call `torch.cuda.set_device(local_rank)` before the first collective, and start one rank for each GPU.",
    ),
    "mismatch": (
        "collective-mismatch",
        "NCCL received a message of another size than it expected",
        "make every rank issue the same collectives, with the same sizes, in the same order.",
    ),
    "no-interface": ("network-unreachable", "NCCL found no network interface to use", INTERFACE_FIX),
    "link": (
        "network-unreachable",
        "the network gave up on a transfer",
        "check the links at both ends (`ibstat`), and restart without the bad node. `NCCL_IB_DISABLE=1` is a test.",
    ),
    "connect": ("network-unreachable", "NCCL could not connect to a peer", INTERFACE_FIX),
}


def _troubles(job: JobIndex) -> list[NcclTrouble]:
    return [event for event in job.evidence.events if isinstance(event, NcclTrouble)]


def failure(job: JobIndex) -> Finding | None:
    """Only one from before the time-outs: ranks that abort break their connections too."""
    pending = (op for p in job.now.processes for each in p.memberships for op in each.pending)
    first_timeout = min((op.time for op in pending if op.timed_out), default=float("inf"))
    troubles = [each for each in _troubles(job) if each.kind in _MEANINGS and each.time < first_timeout]
    if not troubles:
        return None
    first = min(troubles, key=lambda each: list(_MEANINGS).index(each.kind))
    cause, summary, fix = _MEANINGS[first.kind]
    alike = [each for each in troubles if each.kind == first.kind]
    peers = sorted({each.peer for each in alike} - {""})
    where = f"it was reported on {first.node}" if first.node else "it was NCCL that reported it"
    evidence = [where, f"at the other end: {', '.join(peers[:4])}" if peers else None]
    found = quoting(job, cause, summary, alike, evidence, fix)
    if cause == "resource-exhausted":
        found.ranks = sorted({each.rank for each in alike if each.rank is not None})
    return found


def different_calls(job: JobIndex) -> Finding | None:
    """Only a process's sole communicator of all ranks is known to be the same one as another's."""
    calls = [event for event in job.evidence.events if isinstance(event, NcclCall)]
    world = max([*(each.size for each in calls), *(p.world_size or 0 for p in job.ranks.values())], default=0)
    calls = [each for each in calls if each.size == world]
    members = {(each.node, each.pid) for each in calls}
    if len(members) > world or len({(each.node, each.pid, each.handle) for each in calls}) > len(members):
        return None
    by_number = defaultdict(list)
    for call in calls:
        by_number[call.seq].append(call)
    for seq, made in sorted(by_number.items()):
        kinds = Counter((each.name, each.count) for each in made).most_common()
        if len(kinds) > 1:
            odd = [each for each in made if (each.name, each.count) != kinds[0][0]]
            usual = [each for each in made if (each.name, each.count) == kinds[0][0]]
            told = [f"{each.name} of {each.count} elements" for each in (odd[0], usual[0])]
            summary = f"collective #{seq} is {told[0]} on some ranks, and {told[1]} on others"
            evidence = ["NCCL pairs calls up by their order"]
            found = quoting(job, "collective-mismatch", summary, [odd[0], usual[0]], evidence, _MEANINGS["mismatch"][2])
            blamed = odd if kinds[0][1] > kinds[1][1] else made
            found.ranks = sorted({each.rank for each in blamed if each.rank is not None})
            return found
    return None


def is_stuck(job: JobIndex) -> bool:
    return any(each.kind == "watchdog-stuck" for each in _troubles(job))


def first_collective(job: JobIndex) -> Finding | None:
    """All ranks agree on their very first collective, and it does not finish: the path between them never worked."""
    pending = [each.pending[0] for process in job.ranks.values() for each in process.memberships if each.pending]
    calls = {(op.seq, op.name, op.sizes, op.timed_out) for op in pending}
    transports = [event for event in job.evidence.events if isinstance(event, NcclTransport)]
    first = (1,) if job.steps else (0, 1)  # old watchdogs print no number
    if len(calls) == 1 and len(pending) == len(job.ranks) and pending[0].seq in first and pending[0].timed_out:
        evidence = [f"every rank timed out in the same {pending[0].name}, its first"]
        done = [each for each in job.evidence.events if isinstance(each, NcclInit) and each.state == "complete"][:1]
        if remote := [each for each in transports if each.kind.startswith("NET")]:
            summary = f"NCCL was set up, but no data has ever crossed {remote[0].kind}"
            return quoting(job, "network-unreachable", summary, [remote[0], *done], evidence, INTERFACE_FIX)
        if direct := [each for each in transports if each.kind == "P2P"]:
            summary = "NCCL was set up, but no data has ever crossed the direct path between the GPUs"
            return quoting(job, "gpu-stuck", summary, [direct[0], *done], evidence, as_fix(NO_P2P))
    if stuck := [each for each in _troubles(job) if each.kind == "watchdog-stuck" and not pending]:
        summary = "torch's NCCL watchdog itself stopped, as it does behind a CUDA call that never returns"
        return quoting(job, "unknown", summary, stuck, ["it names no collective"], WHILE_IT_HANGS)
    return None
