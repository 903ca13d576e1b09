"""Finds a dead link from the job's own sockets, where data is sent again and again and never acknowledged.

A peer that is merely slow, suspended or not reading still has a kernel that answers, so it never shows here.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...libraries.c10d import INTERFACE_FIX
from ...model.nodes import host_of, name_nodes
from ...model.processes import Descriptor, Process
from ...model.ranks import name_ranks
from ...model.report import Link, ProcessRef
from ..job import JobIndex
from ..wording.names import at, place
from . import lost_node
from .base import Candidate, Tier, blame
from .context import RuleContext

LEAST_RETRIES = 3
MOST_SOCKETS_SHOWN = 2
FIRST_USER_PORT = 1024

_FIX = "check the link there (`ip -s link`, the switch, the firewall), or restart without that node."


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


def dead_link(context: RuleContext) -> Iterator[Candidate]:
    """Report a dead network link. Ranks behind one stop in different calls, which would look like a mismatch."""
    job = context.job
    if context.proved or not (dead := _dead_sockets(job, [root.process for root in context.waiting])):
        return
    call, ends = context.calls[-1], {(host_of(each.process.node), host_of(each.far)) for each in dead}
    seen = {host_of(process.node) for process in job.now.processes}
    silent = sorted(set(map(host_of, job.now.silent_nodes))) if any(far not in seen for _, far in ends) else []
    hosts, what = (set[str](), f"{name_nodes(silent)} cannot be reached") if silent else _cut_off(ends)
    evidence = list(map(_describe, dead[:MOST_SOCKETS_SHOWN]))
    if len(dead) > MOST_SOCKETS_SHOWN:
        evidence.append(f"so it is with {len(dead) - MOST_SOCKETS_SHOWN:,} more connections")
    culprits = [process for process in job.ranks.values() if host_of(process.node) in hosts]
    if silent:
        evidence.append("no answer comes from hangdog there either, so the machine is down or has lost all its links")
    elif any(far in seen for _, far in ends):
        evidence.append("both machines are up, since hangdog answers on each")
    fix = lost_node.FIX if silent else INTERFACE_FIX if all(each.socket.state == "syn-sent" for each in dead) else _FIX
    found = blame(job, "network-unreachable", what, culprits, place(job, call.stack, depth=2), evidence, fix)
    found.summary = f"{call.what}{at(call.stack)} cannot finish: {what}."  # the name of a call keeps its case
    if silent:
        found.ranks = sorted(context.awaited - job.ranks.keys())
        found.processes = [ProcessRef(host, None, None) for host in silent]
    target = name_ranks(found.ranks) if silent and found.ranks else "the network"
    found.chain = [Link(call.who, target, call.what, "may-move")]
    yield Candidate(Tier.FAILURE, found)


def _cut_off(ends: set[tuple[str, str]]) -> tuple[set[str], str]:
    """Return the hosts to blame for dead connections between these pairs of hosts, and a phrase that says so."""
    common, everyone = set.intersection(*map(set, ends)), {host for end in ends for host in end}
    if len(common) == 1 and len(ends) > 1:
        return common, f"{name_nodes(common)} is cut off from {name_nodes(everyone - common)}"
    if common:
        return common, f"the link between {min(common)} and {max(common)} is dead"
    return everyone, f"links are dead between {name_nodes(everyone)}"


def _dead_sockets(job: JobIndex, processes: list[Process]) -> list[_DeadSocket]:
    """Return these processes' unanswered connections to the job's own nodes. No other can hold up a collective."""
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
