"""A job whose ranks never all met, by the word of the store or of NCCL's set-up."""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Iterator

from ...libraries.nccl import INTERFACE_FIX
from ...model.events import NcclInit, NcclInterface, NcclTrouble, StoreTimeout
from ...model.ranks import name_ranks
from ..names import place
from .base import WHILE_IT_HANGS, Candidate, Tier, quoting
from .scene import Scene

_START_FIX = (
    "start as many processes as the world size says (under Slurm, with `srun`), and read the start of the missing "
    "ranks' logs."
)


def store_timeout(scene: Scene) -> Iterator[Candidate]:
    job, waits = scene.job, [each for each in scene.events(StoreTimeout) if not _only_began(each)]
    if not waits:
        return
    first = min(reversed(waits), key=lambda each: ("clients", "connect", "key").index(each.kind))
    missing = list(first.ranks)
    if first.kind == "clients":
        summary, fix = f"only {first.joined} of {first.expected} ranks joined", _START_FIX
        for known in ({each.rank for each in waits} - {None}, job.ranks.keys()):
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
    alike = [each for each in waits if each.kind == first.kind]
    found = quoting("rendezvous-incomplete", summary, alike, evidence, fix, missing)
    found.locations = place(job, job.roots[0].thread.stack, "waited here") if job.roots else []
    yield Candidate(Tier.CIRCUMSTANCE, found)


def _only_began(wait: StoreTimeout) -> bool:
    return wait.kind == "clients" and wait.joined is None


def roll_call(scene: Scene) -> Iterator[Candidate]:
    """Each rank says that it is joining, and rank 0 would have said that all had."""
    began = list(filter(_only_began, scene.events(StoreTimeout)))
    present = {each.rank for each in began if each.rank is not None}
    if 0 not in present or scene.events(NcclInit) or any(p.memberships for p in scene.job.ranks.values()):
        return
    if missing := {*range(began[0].expected or 0)} - present:
        summary = f"{name_ranks(present)} began to join the group, and nothing was heard of {name_ranks(missing)}"
        evidence = ["rank 0 never said that all had joined"]
        yield Candidate(
            Tier.CIRCUMSTANCE, quoting("rendezvous-incomplete", summary, began, evidence, _START_FIX, missing)
        )


def _unfinished(scene: Scene) -> list[NcclInit]:
    """The starts of the first communicator that no member completed."""
    states: dict[tuple[str, int], list[NcclInit]] = defaultdict(list)
    for event in scene.events(NcclInit):
        if event.state != "closed":
            states[event.communicator, event.size].append(event)
    return next((each for each in states.values() if all(event.state == "started" for event in each)), [])


def cannot_connect(scene: Scene) -> Iterator[Candidate]:
    """NCCL has chosen an interface that leads nowhere, or keeps retrying."""
    retries = [each for each in scene.events(NcclTrouble) if each.kind == "retry"]
    chosen = list({each.node: each for each in scene.events(NcclInterface)}.values())
    users = Counter(each.address for each in chosen)
    local = [each for each in chosen if _is_loopback(each.address) or users[each.address] > 1]
    if local and len(chosen) > 1 and (_unfinished(scene) or not scene.events(NcclInit)) and not scene.job.steps:
        summary = f"NCCL chose {local[0].name} ({local[0].address}), over which the nodes cannot reach each other"
        told, why = [*local[:2], *retries[:1]], f"the job spans {len(chosen)} nodes, and NCCL's set-up never completed"
    elif retries:
        summary = f"NCCL keeps failing to connect to {retries[0].peer or 'a peer'}"
        told, why = [*retries, *chosen], "its set-up never completed"
    else:
        return
    yield Candidate(Tier.CIRCUMSTANCE, quoting("network-unreachable", summary, told, [why], INTERFACE_FIX))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def unfinished_set_up(scene: Scene) -> Iterator[Candidate]:
    if not (starts := _unfinished(scene)):
        return
    size, members = starts[0].size, {each.member for each in starts}
    whole_world = all(each.rank == each.member for each in starts)
    if not whole_world or not len(members) < size < 2 * len(members):  # more likely, the log of one node of several
        summary = "NCCL's set-up began and never completed"
        yield Candidate(Tier.POSITION, quoting("unknown", summary, starts, [], WHILE_IT_HANGS))
        return
    missing = [rank for rank in range(size) if rank not in members]
    summary = f"{name_ranks(members)} began NCCL's set-up, and {name_ranks(missing)} never did"
    fix = f"find what keeps {name_ranks(missing)} from the first collective: {WHILE_IT_HANGS}"
    evidence = [f"the communicator needs {size} ranks"]
    yield Candidate(Tier.CIRCUMSTANCE, quoting("rendezvous-incomplete", summary, starts, evidence, fix, missing))
