"""Why a job's nodes have not met: one looks for the store in the wrong place, or one has not arrived.

The sockets tell them apart. A process that has reached the rendezvous and has no connection to the store is not late.
"""

from ...model.nodes import host_of, name_nodes
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, ProcessRef
from ..frames import find
from ..job import Actor, JobIndex
from ..names import place
from .base import blame
from .network import port_of, sockets_of

LATE_FIX = "find out why it has not started: is it still queued, pulling its image, or failing before this point?"
_ADDRESS_FIX = (
    "give every node the same MASTER_ADDR and MASTER_PORT (or `--rdzv-endpoint`): an address of node 0 that the others "
    "can reach, not localhost. Then check the firewall."
)


def finding(job: JobIndex, joining: list[Actor]) -> Finding | None:
    training = {process.node for process in job.ranks.values() if process.joined and not process.exit}
    launchers = [each for each in job.now.processes if each.node not in training and _is_launcher_waiting(each)]
    connecting = [root.process for root in joining if _is_connecting(root.process)]
    return _wrong_address(job, launchers or connecting) or _late(job, launchers)


def unreported(job: JobIndex) -> list[str]:
    """Sentences on the nodes that gave no evidence."""
    silent, absent = job.now.silent_nodes, job.now.absent_nodes
    never = f"{absent} of the job's nodes {'has' if absent == 1 else 'have'} not reported: late, or never started"
    return [never] * bool(absent) + [f"{name_nodes(silent)} started, and no longer answers"] * bool(silent)


def _is_launcher_waiting(process: Process) -> bool:
    return bool(process.main and find(process.main.stack, "elastic/agent/server/api.py", "_rendezvous"))


def _is_connecting(process: Process) -> bool:
    return bool(process.main and find(process.main.stack, "torch/distributed/rendezvous.py", "_create_c10d_store"))


def _ranks(job: JobIndex, process: Process) -> tuple[int, ...]:
    if process.rank is not None and not _is_launcher_waiting(process):
        return (process.rank,)
    return job.now.launches[process.node].ranks if process.node in job.now.launches else ()


def _wrong_address(job: JobIndex, waiting: list[Process]) -> Finding | None:
    """Where no store is open and its host may be yet to come, nobody could be connected."""
    hosts = [each for process in waiting for each in (process, *job.ancestors(process))]
    stores = {port_of(s.local): each for each in hosts for s in sockets_of(each) if s.state == "listen"}
    strays = [
        process
        for process in waiting
        if process.descriptors is not None
        and not any(each.state == "established" and port_of(each.remote) in stores for each in sockets_of(process))
    ]
    everyone = not unreported(job) and len({process.node for process in waiting}) == len(job.now.launches)
    if not strays or not (stores or (everyone and _is_launcher_waiting(waiting[0]))):
        return None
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
    found = blame(job, "rendezvous-incomplete", summary, strays, locations, evidence, _ADDRESS_FIX)
    found.ranks = ranks
    return found


def _late(job: JobIndex, launchers: list[Process]) -> Finding | None:
    """torchrun starts no rank until all nodes are there, so the missing ranks are known only from its options."""
    if not launchers or not job.now.launches:
        return None
    here = {process.node for process in launchers}
    busy = sorted(job.now.launches.keys() - here)
    missing = len(busy) + len(job.now.silent_nodes) + job.now.absent_nodes
    if not missing:
        return None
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
    return found
