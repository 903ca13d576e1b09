"""A dead link, from the job's own sockets: data that the kernel has sent again and again, and nobody acknowledges.

A peer that is merely slow, suspended or not reading still has a kernel that answers, so it never shows here.
"""

from collections import defaultdict
from dataclasses import dataclass

from ...model.nodes import host_of, name_nodes
from ...model.processes import Descriptor, Process
from ...model.ranks import name_ranks
from ...model.report import Finding, Link, ProcessRef
from ..job import Actor, JobIndex
from ..names import at, place
from ..proof.graph import Graph
from .base import blame
from .mismatch import camps_of

LEAST_RETRIES = 3
MOST_SOCKETS_SHOWN = 2
FIRST_USER_PORT = 1024

_FIX = "check the link there (`ip -s link`, the switch, the firewall), or restart without that node."
_NEVER_WORKED_FIX = (
    "name the interface that the nodes share in `NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`, and let the firewall "
    "pass all ports between them."
)


@dataclass(frozen=True)
class _DeadSocket:
    process: Process
    socket: Descriptor
    far: str  # a node, or an address where no node that we saw has it


def sockets_of(process: Process) -> list[Descriptor]:
    return [each for each in (process.descriptors or {}).values() if each.kind == "tcp"]


def address_of(end: str) -> str:
    return end.rpartition(":")[0]


def port_of(end: str) -> int:
    return int(end.rpartition(":")[2] or 0)


def finding(job: JobIndex, graph: Graph, roots: list[Actor], awaited: set[int]) -> Finding | None:
    """`roots` are the ranks that wait for other ranks."""
    dead = _dead_sockets(job, [root.process for root in roots])
    if not dead:
        return None
    camp = camps_of(graph, roots)[-1]
    ends = {(host_of(each.process.node), host_of(each.far)) for each in dead}
    common = set.intersection(*map(set, ends))
    seen = {host_of(process.node) for process in job.now.processes}
    silent = sorted({host_of(node) for node in job.now.silent_nodes}) if any(far not in seen for _, far in ends) else []
    if silent:
        hosts, what = set(), f"{name_nodes(silent)} cannot be reached"
    elif len(common) == 1 and len(ends) > 1:
        hosts, what = (
            common,
            f"{name_nodes(common)} is cut off from {name_nodes({h for end in ends for h in end} - common)}",
        )
    elif common:
        hosts, what = common, f"the link between {' and '.join(sorted(common) * (3 - len(common)))} is dead"
    else:
        hosts = {host for end in ends for host in end}
        what = f"links are dead between {name_nodes(hosts)}"
    summary = f"{camp.what}{at(camp.stack)} cannot finish: {what}"
    evidence = [_describe(each) for each in dead[:MOST_SOCKETS_SHOWN]]
    if len(dead) > MOST_SOCKETS_SHOWN:
        evidence.append(f"so it is with {len(dead) - MOST_SOCKETS_SHOWN:,} more connections")
    culprits = [process for process in job.ranks.values() if host_of(process.node) in hosts]
    fix = _NEVER_WORKED_FIX if all(each.socket.state == "syn-sent" for each in dead) else _FIX
    found = blame(job, "network-unreachable", summary, culprits, place(job, camp.stack, depth=2), evidence, fix)
    found.summary = summary + "."  # it starts with the name of a call
    if silent:
        found.ranks, found.processes = sorted(awaited - job.ranks.keys()), [ProcessRef(h, None, None) for h in silent]
    found.chain = [
        Link(camp.who, name_ranks(found.ranks) if silent and found.ranks else "the network", camp.what, "may-move")
    ]
    return found


def _dead_sockets(job: JobIndex, processes: list[Process]) -> list[_DeadSocket]:
    """Only those to the job's own nodes: a tracker that cannot reach its server holds up no collective."""
    unanswered = [
        (process, socket)
        for process in processes
        for socket in sockets_of(process)
        if socket.retries >= LEAST_RETRIES and socket.state in ("established", "syn-sent")
    ]
    if not unanswered:
        return []
    nodes_at = defaultdict(set)
    for process in job.now.processes:
        for socket in sockets_of(process):
            nodes_at[address_of(socket.local)].add(process.node)
    some_unseen = bool(job.now.silent_nodes or job.now.absent_nodes)
    dead = []
    for process, socket in unanswered:
        address = address_of(socket.remote)
        if nodes := nodes_at.get(address):
            dead.append(_DeadSocket(process, socket, process.node if process.node in nodes else min(nodes)))
        elif (some_unseen or not process.memberships) and port_of(socket.remote) >= FIRST_USER_PORT:
            dead.append(_DeadSocket(process, socket, address))
    return dead


def _describe(dead: _DeadSocket) -> str:
    socket, who = dead.socket, f"rank {dead.process.rank} on {host_of(dead.process.node)}"
    if socket.state == "syn-sent":
        return f"{who} has had no answer to {socket.retries + 1} attempts to connect to {socket.remote}"
    return (
        f"{who} has {socket.unsent:,} bytes from {socket.local} to {socket.remote} unacknowledged "
        f"after {socket.retries} retries"
    )
