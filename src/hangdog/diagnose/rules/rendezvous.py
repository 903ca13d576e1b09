"""Finds ranks or nodes that never all met, by where they wait, by their sockets, or by their log lines."""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ...libraries import c10d
from ...libraries.launchers import AWAITS_NODES
from ...libraries.nccl import INTERFACE_FIX
from ...model.base import Stack
from ...model.events import NcclInit, NcclInterface, NcclTrouble, ProcessEvent, StoreTimeout
from ...model.nodes import host_of, name_nodes
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, Link, ProcessRef
from ...model.threads import Call
from ..job import Actor, JobIndex
from ..proof.waits.rendezvous import expected_ranks, joining
from ..wording.names import at, place, ranks_name, reference, short
from .base import MOST_PROCESSES, Candidate, Tier, blame, from_events
from .calls import rank_condition
from .context import RuleContext
from .network import port_of, sockets_of

_LATE_FIX = "find out why it has not started: is it still queued, pulling its image, or failing before this point?"
_TOO_MANY_FIX = (
    "start as many processes as the world size says, and no more. If that is so, another job or an earlier attempt "
    "shares the store: use a new `MASTER_PORT` or `init_method` file."
)
_START_FIX = (
    "start as many processes as the world size says (under Slurm, with `srun`), and read the start of the missing "
    "ranks' logs."
)


def group_incomplete(context: RuleContext) -> Iterator[Candidate]:
    if not context.joining:
        return
    job, waiting = context.job, _in_agreement(context.joining)
    first, call = waiting[0], joining(waiting[0])
    processes, what = [root.process for root in waiting], context.graph.waits[first].what
    who = ranks_name(processes) if first.process.rank is not None else "the job"
    present = {process.rank for process in processes if process.rank is not None}
    expected = expected_ranks(job, first)
    missing = [rank for rank in expected if rank not in present]
    summary = f"{who} {'waits' if len(waiting) == 1 else 'wait'} {'in' if call else 'for'} {what}"
    summary += f" for {name_ranks(missing)}, which never joined" if missing and call else ""
    found = _finding(job, first, summary, missing, len(expected))
    if call == "new_group" and missing and (condition := rank_condition(job, _apart(job, first, missing))):
        found.evidence.insert(0, f"The call on {who} is under a condition on the rank, at {short(condition)}.")
        found.ranks, found.processes = sorted(present), [reference(job, each) for each in processes[:MOST_PROCESSES]]
    elif not missing and job.evidence.lists_processes:  # all are seen and nothing separates them, so all are named
        found.ranks = sorted(present)
    if missing:
        found.chain = [Link(who, name_ranks(missing), what, "dead-end" if first in context.graph.stuck else "may-move")]
    yield Candidate(Tier.CIRCUMSTANCE, found)


def _apart(job: JobIndex, waiter: Actor, missing: list[int]) -> Stack:
    """Return the frames of a rank's stack that the missing ranks are not in too."""
    theirs = {frame for rank in missing if rank in job.ranks for frame in job.ranks[rank].last_stack}
    return tuple(frame for frame in waiter.thread.stack if frame not in theirs)


def _finding(job: JobIndex, first: Actor, summary: str, missing: list[int], size: int) -> Finding:
    """Return the finding that blames the ranks which are missing from a rendezvous."""
    elsewhere = [job.ranks[rank] for rank in missing if rank in job.ranks]
    unseen = [rank for rank in missing if rank not in job.ranks]
    caught = [error for each in elsewhere[:1] if each.exit for error in each.errors[-1:]]
    locations = [line for error in caught for line in place(job, error.stack, "raised here")]
    locations += place(job, first.thread.stack, depth=2)
    locations += [each for process in elsewhere[:2] for each in place(job, job.main(process).thread.stack)]
    evidence = [f"rank {p.rank} {_whereabouts(job, p)}" for p in elsewhere[:3]]
    if unseen:
        evidence = [
            f"the world size is {size}, and no process was seen for {name_ranks(unseen)}",
            *evidence,
            *_unreported(job),
        ]
    if joining(first) == "new_group":
        fix = c10d.NEW_GROUP_FIX
    elif not joining(first):
        fix = "make sure that some rank sets this key, under the same name, before it waits for the others."
    elif unseen and _unreported(job):
        fix = _LATE_FIX
    elif missing and not unseen:
        fix = c10d.JOIN_FIX.format(name_ranks(missing))
    elif missing or not size:
        fix = _START_FIX
    else:
        fix = c10d.MEETING_PLACE_FIX
    evidence = evidence or ["every rank is waiting" if size else "nothing shows where the other ranks are"]
    found = blame(job, "rendezvous-incomplete", summary, elsewhere, locations, evidence, fix)
    found.ranks = missing
    return found


def _in_agreement(waiting: list[Actor]) -> list[Actor]:
    """Return the largest set of ranks that are making the same process group, going by torch's count of groups."""
    making = defaultdict(list)
    for root in waiting:
        calls = (each for each in root.thread.subjects if isinstance(each, Call) and each.ordinal is not None)
        making[next(((call.ordinal, call.members) for call in calls), (0, ()))].append(root)
    return making[max(making, key=lambda group: (len(making[group]), group))]


def _whereabouts(job: JobIndex, process: Process) -> str:
    main = job.main(process)
    if process.exit:
        return "has ended" + "".join(f", after it raised {error.text}" for error in process.errors[-1:])
    if joining(main) == "new_group":
        return "is making another group: it skipped an earlier `new_group`, or passes other ranks"
    return f"is elsewhere{at(main.thread.stack)}"


def _unreported(job: JobIndex) -> list[str]:
    """Return sentences on the job's nodes that never reported, or that have stopped answering."""
    silent, absent = job.now.silent_nodes, job.now.absent_nodes
    never = f"{absent} of the job's nodes {'has' if absent == 1 else 'have'} not reported: late, or never started"
    return ([never] if absent else []) + ([f"{name_nodes(silent)} started, and no longer answers"] if silent else [])


def _waiting_launchers(context: RuleContext) -> list[Process]:
    """Return the launchers that wait for the other nodes, and have started no rank."""
    job = context.job
    training = {process.node for process in job.ranks.values() if process.joined and not process.exit}
    processes = job.now.processes if context.stopped and not context.proved else ()
    return [each for each in processes if each.node not in training and _is_launcher_waiting(each)]


def _is_launcher_waiting(process: Process) -> bool:
    return bool(process.main and AWAITS_NODES.on(process.main.stack))


def _ranks(job: JobIndex, process: Process) -> tuple[int, ...]:
    if process.rank is not None and not _is_launcher_waiting(process):
        return (process.rank,)
    return job.now.launches[process.node].ranks if process.node in job.now.launches else ()


def wrong_address(context: RuleContext) -> Iterator[Candidate]:
    """Find a rank or launcher that cannot connect to the rendezvous store, though that is, or should be, listening."""
    job = context.job
    connecting = [
        root.process for root in context.joining if c10d.CONNECTING.on(root.thread.stack) and not context.proved
    ]
    waiting = _waiting_launchers(context) or connecting
    hosts = [each for process in waiting for each in (process, *job.ancestors(process))]
    stores = {port_of(s.local): each for each in hosts for s in sockets_of(each) if s.state == "listen"}
    unconnected = [process for process in waiting if _is_unconnected(process, stores)]
    everyone = not _unreported(job) and len({process.node for process in waiting}) == len(job.now.launches)
    if unconnected and (stores or (everyone and _is_launcher_waiting(waiting[0]))):
        yield Candidate(Tier.FAILURE, _unconnected_finding(job, unconnected, stores))


def _is_unconnected(process: Process, stores: dict[int, Process]) -> bool:
    ports = (port_of(each.remote) for each in sockets_of(process) if each.state == "established")
    return process.descriptors is not None and stores.keys().isdisjoint(ports)


def _unconnected_finding(job: JobIndex, unconnected: list[Process], stores: dict[int, Process]) -> Finding:
    ranks = sorted({rank for process in unconnected for rank in _ranks(job, process)})
    who = name_nodes(host_of(process.node) for process in unconnected)
    who = f"{name_ranks(ranks)} on {who}" if ranks else f"the launcher on {who}"
    summary = f"{who} reached the rendezvous and cannot connect to its store: the address is wrong or blocked"
    first = unconnected[0]
    given = job.now.launches[first.node].address if first.node in job.now.launches else ""
    trying = next((each.remote for each in sockets_of(first) if each.state == "syn-sent"), None)
    evidence = [
        f"the address given on {host_of(first.node)} is {given}" if given else None,
        f"its attempts to connect to {trying} get no answer" if trying else "it has no connection to the store",
        *(f"the store listens on {host_of(each.node)}, port {port}" for port, each in list(stores.items())[:1]),
        None if stores else "no node has opened the store, so none takes that address for its own",
    ]
    locations = place(job, job.main(first).thread.stack, depth=2)
    found = blame(job, "rendezvous-incomplete", summary, unconnected, locations, evidence, c10d.ADDRESS_FIX)
    found.ranks = ranks
    return found


def late_node(context: RuleContext) -> Iterator[Candidate]:
    """Report nodes that torchrun still waits for. No rank has started, so the missing ones come from its options."""
    job = context.job
    if not job.now.launches or not (launchers := _waiting_launchers(context)):
        return
    here = {process.node for process in launchers}
    busy = sorted(job.now.launches.keys() - here)
    missing = len(busy) + len(job.now.silent_nodes) + job.now.absent_nodes
    if not missing:
        return
    each = len(job.now.launches[launchers[0].node].ranks)
    arrived = {rank for node in here for rank in job.now.launches[node].ranks}
    ranks = [rank for rank in range(each * (len(here) + missing)) if rank not in arrived]
    summary = (
        f"the launcher waits for {missing} of {len(here) + missing} nodes, which {'is' if missing == 1 else 'are'} late"
    )
    summary += f": {name_ranks(ranks)} never started" if ranks else ""
    evidence = [
        f"the launcher on {name_nodes(busy)} has not reached the rendezvous" if busy else None,
        *_unreported(job),
    ]
    found = blame(job, "rendezvous-incomplete", summary, [], [], evidence, _LATE_FIX)
    found.ranks = ranks
    found.processes = [ProcessRef(host_of(node), None, None) for node in (*busy, *job.now.silent_nodes)]
    yield Candidate(Tier.FAILURE, found)


def never_joined(context: RuleContext) -> Iterator[Candidate]:
    """Find, from the messages of the store and of NCCL, ranks that never joined the others."""
    job, began = context.job, list(filter(_only_began, context.events(StoreTimeout)))
    if waits := [each for each in context.events(StoreTimeout) if not _only_began(each)]:
        yield Candidate(Tier.CIRCUMSTANCE, _store_timeout(context, waits))
    elif starts := _unfinished(context):
        size, members = starts[0].size, {each.member for each in starts}
        # If half of the ranks or more are missing, this is more likely the log of one node of several.
        if all(each.rank == each.member for each in starts) and len(members) < size < 2 * len(members):
            fix = f"find what keeps the missing ranks from the first collective: {context.next_step()}"
            yield _only_some_began("NCCL's set-up", starts, size, fix)
        else:
            summary = "NCCL's set-up began and never completed"
            yield Candidate(Tier.POSITION, from_events("unknown", summary, starts, [], context.next_step()))
    elif began and not context.events(NcclInit) and not any(each.memberships for each in job.ranks.values()):
        present, size = {each.rank for each in began}, began[0].expected or 0
        if 0 in present and not present.issuperset(range(size)):  # Rank 0 would have said that all had joined.
            yield _only_some_began("to join the group", began, size, _START_FIX)


def _only_some_began(what: str, starts: Sequence[ProcessEvent], size: int, fix: str) -> Candidate:
    present = {each.rank for each in starts if each.rank is not None}
    missing = set(range(size)) - present
    summary = f"{name_ranks(present)} began {what}, and nothing was heard of {name_ranks(missing)}"
    found = from_events("rendezvous-incomplete", summary, starts, [f"the group needs {size} ranks"], fix, missing)
    return Candidate(Tier.CIRCUMSTANCE, found)


def _store_timeout(context: RuleContext, waits: list[StoreTimeout]) -> Finding:
    job = context.job
    first = min(reversed(waits), key=lambda each: ("clients", "connect", "key").index(each.kind))
    missing = list(first.ranks)
    if first.kind == "clients" and (first.joined or 0) > (first.expected or 0):
        summary, fix = f"{first.joined} processes joined a group that has {first.expected} ranks", _TOO_MANY_FIX
    elif first.kind == "clients":
        summary, fix = f"only {first.joined} of {first.expected} ranks joined", _START_FIX
        for known in ({each.rank for each in waits} - {None}, job.ranks.keys()):
            if len(known) == first.joined and not missing:
                missing = [rank for rank in range(first.expected or 0) if rank not in known]
    elif first.kind == "connect":
        summary = f"nobody answers at the rendezvous address {first.address}".strip()
        fix = "check that the first node has started, and that every node can connect to that address and port."
    elif missing:
        summary = f"the others waited in the store for {name_ranks(missing)}, which never came to their first call"
        fix = f"find what keeps {name_ranks(missing)} from that call: {context.next_step()}"
    else:
        summary, fix = "a wait in the store for another rank or node timed out", context.next_step()
    evidence = [f"nothing was heard of {name_ranks(missing)}" if missing else "the log does not say who is missing"]
    if fix is _TOO_MANY_FIX:
        evidence = ["the store's barrier waits for exactly as many as the world size"]
    alike = [each for each in waits if each.kind == first.kind]
    found = from_events("rendezvous-incomplete", summary, alike, evidence, fix, missing)
    found.locations = place(job, job.roots[0].thread.stack, "waited here") if job.roots else []
    return found


def _only_began(wait: StoreTimeout) -> bool:
    return wait.kind == "clients" and wait.joined is None


def _unfinished(context: RuleContext) -> list[NcclInit]:
    """Return the start events of the first NCCL communicator that no member finished setting up."""
    states: dict[tuple[str, int], list[NcclInit]] = defaultdict(list)
    for event in context.events(NcclInit):
        if event.state != "closed":
            states[event.communicator, event.size].append(event)
    return next((each for each in states.values() if all(event.state == "started" for event in each)), [])


def cannot_connect(context: RuleContext) -> Iterator[Candidate]:
    """Report that NCCL chose an interface over which the nodes cannot meet, or keeps failing to connect."""
    retries = [each for each in context.events(NcclTrouble) if each.kind == "retry"]
    chosen = list({each.node: each for each in context.events(NcclInterface)}.values())
    users = Counter(each.address for each in chosen)
    local = [each for each in chosen if _is_loopback(each.address) or users[each.address] > 1]
    if local and len(chosen) > 1 and (_unfinished(context) or not context.events(NcclInit)) and not context.job.steps:
        summary = f"NCCL chose {local[0].name} ({local[0].address}), over which the nodes cannot reach each other"
        told, why = [*local[:2], *retries[:1]], f"the job spans {len(chosen)} nodes, and NCCL's set-up never completed"
    elif retries:
        summary = f"NCCL keeps failing to connect to {retries[0].peer or 'a peer'}"
        told, why = [*retries, *chosen], "its set-up never completed"
    else:
        return
    yield Candidate(Tier.CIRCUMSTANCE, from_events("network-unreachable", summary, told, [why], INTERFACE_FIX))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
