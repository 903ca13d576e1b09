"""A job whose ranks never all met, by the word of the store or of NCCL's set-up."""

import ipaddress
from collections import defaultdict

from ...model.events import NcclInit, NcclInterface, NcclTrouble, StoreTimeout
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..job import JobIndex
from ..names import place
from .base import WHILE_IT_HANGS, quoting
from .transport import INTERFACE_FIX

_START_FIX = (
    "start as many processes as the world size says (under Slurm, with `srun`), and read the start of the missing "
    "ranks' logs."
)


def finding(job: JobIndex) -> Finding | None:
    return _unreachable(job) or _store(job) or _set_up(job) or _roll_call(job)


def _store(job: JobIndex) -> Finding | None:
    waits = [event for event in job.evidence.events if isinstance(event, StoreTimeout) and not _only_began(event)]
    if not waits:
        return None
    first = min(reversed(waits), key=lambda each: ("clients", "connect", "key").index(each.kind))
    alike = [each for each in waits if each.kind == first.kind]
    present, missing = {each.rank for each in waits} - {None}, list(first.ranks)
    if first.kind == "clients":
        summary, fix = f"only {first.joined} of {first.expected} ranks joined", _START_FIX
        for known in (present, job.ranks.keys()):
            if len(known) == first.joined and not missing:
                missing = [rank for rank in range(first.expected or 0) if rank not in known]
    elif first.kind == "connect":
        summary = f"nobody answers at the rendezvous address {first.address}".strip()
        fix = "check that the first node has started, and that every node can connect to that address and port."
    elif missing:
        summary = f"the others waited in the store for {name_ranks(missing)}, which never came to their first call"
        fix = f"find what keeps {name_ranks(missing)} from that call: {WHILE_IT_HANGS}"
    else:
        summary, fix = "a wait in the store for another rank or node timed out", _START_FIX
    evidence = [f"nothing was heard of {name_ranks(missing)}" if missing else "the log does not say who is missing"]
    found = quoting(job, "rendezvous-incomplete", summary, alike, evidence, fix)
    found.ranks = missing
    found.locations = [each for root in job.roots[:1] for each in place(job, root.thread.stack, "waited here")]
    return found


def _only_began(wait: StoreTimeout) -> bool:
    return wait.kind == "clients" and wait.joined is None


def _roll_call(job: JobIndex) -> Finding | None:
    """Each rank says that it is joining, and rank 0 would have said that all had."""
    began = [event for event in job.evidence.events if isinstance(event, StoreTimeout) and _only_began(event)]
    present = {each.rank for each in began if each.rank is not None}
    met = any(p.memberships for p in job.ranks.values()) or any(isinstance(e, NcclInit) for e in job.evidence.events)
    if met or 0 not in present or not (missing := sorted({*range(began[0].expected or 0)} - present)):
        return None
    summary = f"{name_ranks(present)} began to join the group, and nothing was heard of {name_ranks(missing)}"
    found = quoting(job, "rendezvous-incomplete", summary, began, ["rank 0 never said that all had joined"], _START_FIX)
    found.ranks = missing
    return found


def _unfinished(job: JobIndex) -> list[NcclInit]:
    """The starts of the first communicator that no member completed."""
    states: dict[tuple[str, int], list[NcclInit]] = defaultdict(list)
    for event in job.evidence.events:
        if isinstance(event, NcclInit) and event.state != "closed":
            states[event.communicator, event.size].append(event)
    return next((each for each in states.values() if all(event.state == "started" for event in each)), [])


def _unreachable(job: JobIndex) -> Finding | None:
    events = job.evidence.events
    retries = [event for event in events if isinstance(event, NcclTrouble) and event.kind == "retry"]
    by_node = {event.node: event for event in events if isinstance(event, NcclInterface)}
    addresses = [each.address for each in by_node.values()]
    local = [each for each in by_node.values() if _is_loopback(each.address) or addresses.count(each.address) > 1]
    never_met = _unfinished(job) or not any(isinstance(event, NcclInit) for event in events)
    if local and len(by_node) > 1 and never_met and not job.steps:
        summary = f"NCCL chose {local[0].name} ({local[0].address}), over which the nodes cannot reach each other"
        evidence = [f"the job spans {len(by_node)} nodes, and NCCL's set-up never completed"]
        return quoting(job, "network-unreachable", summary, [*local[:2], *retries[:1]], evidence, INTERFACE_FIX)
    if retries:
        summary = f"NCCL keeps failing to connect to {retries[0].peer or 'a peer'}"
        evidence = ["its set-up never completed"]
        return quoting(job, "network-unreachable", summary, [*retries, *by_node.values()], evidence, INTERFACE_FIX)
    return None


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _set_up(job: JobIndex) -> Finding | None:
    if not (starts := _unfinished(job)):
        return None
    size, members = starts[0].size, {each.member for each in starts}
    whole_world = all(each.rank == each.member for each in starts)
    if not whole_world or not len(members) < size < 2 * len(members):  # more likely, the log of one node of several
        return quoting(job, "unknown", "NCCL's set-up began and never completed", starts, [], WHILE_IT_HANGS)
    missing = [rank for rank in range(size) if rank not in members]
    summary = f"{name_ranks(members)} began NCCL's set-up, and {name_ranks(missing)} never did"
    fix = f"find what keeps {name_ranks(missing)} from the first collective: {WHILE_IT_HANGS}"
    found = quoting(job, "rendezvous-incomplete", summary, starts, [f"the communicator needs {size} ranks"], fix)
    found.ranks = missing
    return found
