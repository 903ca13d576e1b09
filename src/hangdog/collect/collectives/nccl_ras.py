"""Asks NCCL's RAS service (2.24 and later) which processes are out of step. It knows the ranks of every node."""

import contextlib
import ipaddress
import re
import socket
import time
from collections.abc import Collection, Iterator
from typing import Literal

import psutil

from ...model.events import NcclOutlier
from ..kernel import procfs

DEFAULT_PORT = "28028"
ACCEPT_S = 3.0
MOST_CALLS = 48  # one of eight listeners is missed once in 600 times
ANSWER_S = 3
LONGEST_ANSWER = 1 << 20
MOST_OUTLIERS = 32

_COUNT = re.compile(r"launched up to operation (\d+)|not launched any operations")
_PROCESS = re.compile(r"(?:managed by process|^\s*Process) (\d+) on node (\S+)")  # 2.24 and 2.25 use only the second


def outliers(pids: Collection[int], node: str) -> list[NcclOutlier]:
    """Return the ranks that NCCL's RAS status service reports as behind or unresponsive, or [] if no pid serves it."""
    with contextlib.suppress(OSError, psutil.Error):
        servers = [(psutil.Process(pid), address) for pid in pids for address in _listening(pid)]
        if servers:
            found = parse(_ask(servers[0][1], [process for process, _ in servers]))
            for each in found:
                each.time, each.node = time.time(), node
            return found
    return []


def _listening(pid: int) -> Iterator[tuple[str, int]]:
    port = procfs.environment(pid).get("NCCL_RAS_ADDR", DEFAULT_PORT).rpartition(":")[2]
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(pid).net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr:
                host, own = each.laddr
                if str(own) == port and ipaddress.ip_address(host).is_loopback:
                    yield host, own


def _ask(address: tuple[str, int], servers: list[psutil.Process]) -> str:
    """Return the text of NCCL's RAS report from one of `servers`, or "" if none of them takes a connection.

    All processes on a node share the port, other jobs' too, and the kernel picks one for each call. So nothing is sent
    until one of ours has taken it. With one supervisor for each rank, that takes several calls.
    """
    until = time.monotonic() + ACCEPT_S
    for _ in range(MOST_CALLS):
        with socket.create_connection(address, ACCEPT_S) as channel:
            if _is_taken(channel, servers):
                return _report(channel)
        if time.monotonic() > until:
            break
    return ""


def _is_taken(channel: socket.socket, servers: list[psutil.Process]) -> bool:
    ours = channel.getsockname()[:2]
    for pause_s in (0.005, 0.05):
        time.sleep(pause_s)
        if any(each.raddr == ours for server in servers for each in server.net_connections("tcp")):
            return True
    return False


def _report(channel: socket.socket) -> str:
    # The plain report leaves out a minority of more than 10 ranks, or of more than a quarter.
    channel.sendall(b"TIMEOUT %d\nVERBOSE STATUS\n" % (ANSWER_S - 1))
    answer, until = b"", time.monotonic() + ANSWER_S
    with contextlib.suppress(TimeoutError):
        while len(answer) < LONGEST_ANSWER and (left := until - time.monotonic()) > 0:
            channel.settimeout(left)
            if not (part := channel.recv(1 << 16)):
                break
            answer += part
    return answer.decode(errors="replace")


def parse(text: str) -> list[NcclOutlier]:
    """Return the processes that the text of NCCL's RAS status report lists as behind the others or unresponsive."""
    found: dict[tuple[int, str], NcclOutlier] = {}
    for paragraph in re.split(r"\n\s*\n|\n(?=\s*Communicator ranks have different)", text):
        counts = [int(count or 0) for count in _COUNT.findall(paragraph)]
        count = None
        for line in paragraph.splitlines():
            if told := _COUNT.search(line):
                count = int(told[1] or 0)
            if not (process := _PROCESS.search(line)):
                continue
            kind: Literal["behind", "unresponsive"]
            if re.search(r"\b(INCOMPLETE|DEAD)\b", paragraph):
                kind = "unresponsive"
            elif count is not None and count < max(counts):
                kind = "behind"
            else:
                continue
            found.setdefault((int(process[1]), process[2]), NcclOutlier(kind, int(process[1]), process[2][:64]))
    return list(found.values())[:MOST_OUTLIERS]
