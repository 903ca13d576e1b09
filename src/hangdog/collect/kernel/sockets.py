"""Fills in what each socket of the job is, who is at its other end, and whether that end still answers."""

import contextlib
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterator, Sequence

from ...model.processes import Descriptor, Process
from . import procfs

_TCP_STATES = {1: "established", 2: "syn-sent", 3: "syn-received", 8: "close-wait", 10: "listen"}
_INODE = 9  # its column in /proc/net/tcp

# From linux/sock_diag.h and linux/unix_diag.h: /proc does not name a Unix socket's peer.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP = 4, 20, 0x301
_SHOW_PEER, _PEER, _ALL_STATES = 4, 2, 0xFFFFFFFF
_HEADER, _UNIX_MESSAGE = struct.Struct("=IHHII"), struct.Struct("=BBBBI8x")


def describe(processes: Sequence[Process]) -> None:
    """Add the type, addresses and peer to each socket of these processes, assuming one network namespace."""
    having = [process for process in processes if process.descriptors]
    wanted = [found for p in having for found in (p.descriptors or {}).values() if found.channel.startswith("socket:")]
    if not wanted:
        return
    rows = {f"socket:[{row[_INODE]}]": row for row in _tcp_rows(having[-1].pid)}
    by_ends = {(_address(row[1]), _address(row[2])): channel for channel, row in rows.items()}
    peers = _unix_peers()
    for found in wanted:
        if found.channel in peers:
            found.kind, found.peer = "unix", peers[found.channel]
        elif row := rows.get(found.channel):
            _describe_tcp(found, row)
            found.peer = by_ends.get((found.remote, found.local))


def _describe_tcp(descriptor: Descriptor, row: list[str]) -> None:
    _, local, remote, state, queues, _, retransmissions, _, unanswered_probes = row[:_INODE]
    descriptor.kind, descriptor.local, descriptor.remote = "tcp", _address(local), _address(remote)
    descriptor.state = _TCP_STATES.get(int(state, 16), "closing")
    descriptor.unsent, descriptor.unread = (int(count, 16) for count in queues.split(":"))
    descriptor.retries = max(int(retransmissions, 16), int(unanswered_probes))


def _tcp_rows(pid: int) -> Iterator[list[str]]:
    """Yield the fields of each open TCP socket in this process's network namespace, from /proc/net/tcp."""
    for table in ("tcp", "tcp6"):
        rows = (line.split() for line in (procfs.read(f"/proc/{pid}/net/{table}") or "").splitlines()[1:])
        yield from (row for row in rows if len(row) > _INODE and row[_INODE] != "0")


def _address(text: str) -> str:
    """Convert an address from the hexadecimal form of /proc/net/tcp to `host:port`."""
    digits, _, port = text.partition(":")
    words = (int(digits[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(digits), 8))
    host = ipaddress.ip_address(b"".join(words))
    host = getattr(host, "ipv4_mapped", None) or host
    return f"[{host}]:{int(port, 16)}" if host.version == 6 else f"{host}:{int(port, 16)}"


def _unix_peers() -> dict[str, str]:
    """Map each connected Unix socket's `socket:[inode]` to its peer's. It is empty if the kernel will not say."""
    peers = {}
    request = struct.pack("=BBxxIII8x", socket.AF_UNIX, 0, _ALL_STATES, 0, _SHOW_PEER)
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 1, 0) + request)
        for body in _messages(kernel):
            inode = _UNIX_MESSAGE.unpack_from(body)[-1]
            length, attribute, peer = struct.unpack_from("=HHI", body + bytes(8), _UNIX_MESSAGE.size)
            if length and attribute == _PEER and peer:
                peers[f"socket:[{inode}]"] = f"socket:[{peer}]"
    return peers


def _messages(kernel: socket.socket) -> Iterator[bytes]:
    """Yield the body of each netlink message in the kernel's answer."""
    while True:
        data, offset = kernel.recv(1 << 16), 0
        while offset < len(data):
            length, kind = _HEADER.unpack_from(data, offset)[:2]
            if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                return
            yield data[offset + _HEADER.size : offset + length]
            offset += (length + 3) & ~3
