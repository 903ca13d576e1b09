"""Why a job's nodes have not met: one looks for the store in the wrong place, or one has not arrived.

The sockets tell them apart. A process that has reached the rendezvous and has no connection to the store is not late.
"""

from collections.abc import Iterator

from ...libraries import c10d
from ...libraries.launchers import AWAITS_NODES
from ...model.nodes import host_of, name_nodes
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, ProcessRef
from ..job import JobIndex
from ..names import place
from .base import Candidate, Tier, blame
from .network import port_of, sockets_of
from .scene import Scene

LATE_FIX = "find out why it has not started: is it still queued, pulling its image, or failing before this point?"


def unreported(job: JobIndex) -> list[str]:
    """Sentences on the nodes that gave no evidence."""
    silent, absent = job.now.silent_nodes, job.now.absent_nodes
    never = f"{absent} of the job's nodes {'has' if absent == 1 else 'have'} not reported: late, or never started"
    return ([never] if absent else []) + ([f"{name_nodes(silent)} started, and no longer answers"] if silent else [])


def _waiting_launchers(scene: Scene) -> list[Process]:
    """Those that wait for the other nodes, and have started no rank."""
    job = scene.job
    training = {process.node for process in job.ranks.values() if process.joined and not process.exit}
    processes = job.now.processes if scene.stopped and not scene.proved else ()
    return [each for each in processes if each.node not in training and _is_launcher_waiting(each)]


def _is_launcher_waiting(process: Process) -> bool:
    return bool(process.main and AWAITS_NODES.on(process.main.stack))


def _ranks(job: JobIndex, process: Process) -> tuple[int, ...]:
    if process.rank is not None and not _is_launcher_waiting(process):
        return (process.rank,)
    return job.now.launches[process.node].ranks if process.node in job.now.launches else ()


def wrong_address(scene: Scene) -> Iterator[Candidate]:
    """A process at the rendezvous has no connection to the store, which is open or should be by now."""
    job = scene.job
    connecting = [root.process for root in scene.joining if c10d.CONNECTING.on(root.thread.stack) and not scene.proved]
    waiting = _waiting_launchers(scene) or connecting
    hosts = [each for process in waiting for each in (process, *job.ancestors(process))]
    stores = {port_of(s.local): each for each in hosts for s in sockets_of(each) if s.state == "listen"}
    strays = [process for process in waiting if _is_unconnected(process, stores)]
    everyone = not unreported(job) and len({process.node for process in waiting}) == len(job.now.launches)
    if strays and (stores or (everyone and _is_launcher_waiting(waiting[0]))):
        yield Candidate(Tier.FAILURE, _astray(job, strays, stores))


def _is_unconnected(process: Process, stores: dict[int, Process]) -> bool:
    ports = (port_of(each.remote) for each in sockets_of(process) if each.state == "established")
    return process.descriptors is not None and stores.keys().isdisjoint(ports)


def _astray(job: JobIndex, strays: list[Process], stores: dict[int, Process]) -> Finding:
    ranks = sorted({rank for process in strays for rank in _ranks(job, process)})
    who = name_nodes(host_of(process.node) for process in strays)
    who = f"{name_ranks(ranks)} on {who}" if ranks else f"the launcher on {who}"
    summary = f"{who} reached the rendezvous and cannot connect to its store: the address is wrong or blocked"
    first = strays[0]
    given = job.now.launches[first.node].address if first.node in job.now.launches else ""
    trying = next((each.remote for each in sockets_of(first) if each.state == "syn-sent"), None)
    evidence = [
        f"the address given on {host_of(first.node)} is {given}" if given else None,
        f"its attempts to connect to {trying} get no answer" if trying else "it has no connection to the store",
        *(f"the store listens on {host_of(each.node)}, port {port}" for port, each in list(stores.items())[:1]),
        None if stores else "no node has opened the store, so none takes that address for its own",
    ]
    locations = place(job, job.main(first).thread.stack, depth=2)
    found = blame(job, "rendezvous-incomplete", summary, strays, locations, evidence, c10d.ADDRESS_FIX)
    found.ranks = ranks
    return found


def late_node(scene: Scene) -> Iterator[Candidate]:
    """torchrun starts no rank until all nodes are there, so the missing ranks are known only from its options."""
    job = scene.job
    if not job.now.launches or not (launchers := _waiting_launchers(scene)):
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
        *unreported(job),
    ]
    found = blame(job, "rendezvous-incomplete", summary, [], [], evidence, LATE_FIX)
    found.ranks = ranks
    found.processes = [ProcessRef(host_of(node), None, None) for node in (*busy, *job.now.silent_nodes)]
    yield Candidate(Tier.FAILURE, found)
