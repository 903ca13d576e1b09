"""Fits the job's command and variables to a place that this node was not started for, or to a new first node."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

INDEX_VARIABLE, HEAD_VARIABLE = "HANGDOG_NODE_RANK", "HANGDOG_MASTER_ADDR"

_INDEXES = ("SLURM_NODEID", "SLURM_PROCID", "JOB_COMPLETION_INDEX", "NODE_RANK", "PET_NODE_RANK", "GROUP_RANK", "RANK")
_ADDRESSES = ("MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT")
_HOST = r"\[[\w:]+\]|\$\{\w+\}|\$?[\w.-]+"
# The words of a command are joined by NUL. An option may also be inside a `bash -c` string.
_INDEX_FLAG = re.compile(r"""((?:^|[\0\s])--(?:node|machine)[-_]rank[=\0 ]+["']?)\d+""")
_ADDRESS_FLAG = re.compile(
    rf"""((?:^|[\0\s])--(?:master[-_]addr|main[-_]process[-_]ip|rdzv[-_]endpoint)[=\0 ]+["']?)(?:{_HOST})"""
)


def fitted(
    command: Sequence[str], environment: Mapping[str, str], index: int | None, place: int | None, head: str
) -> tuple[list[str], dict[str, str]]:
    """Return the command for a node that was started as `index`, and the variables to change for it."""
    text, variables = "\0".join(command), {}
    if index is not None and place is not None and place != index:
        text = _INDEX_FLAG.sub(rf"\g<1>{place}", text)
        variables = {name: str(place) for name in _INDEXES if environment.get(name) == str(index)}
        variables[INDEX_VARIABLE] = str(place)
    if head:
        text = _ADDRESS_FLAG.sub(lambda found: found[1] + head, text)
        given = (name for name in _ADDRESSES if environment.get(name))
        variables |= {name: re.sub(_HOST, lambda _: head, environment[name], count=1) for name in given}
        variables[HEAD_VARIABLE] = head
    return text.split("\0"), variables


def is_this_machine(address: str) -> bool:
    """Return whether a rendezvous address, with or without its port, is one of this machine's. It may block."""
    host = re.match(_HOST, address)
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, found in socket.getaddrinfo(host[0].strip("[]"), 0) if host else ():
            with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(found)
                return True
    return False


def own_address() -> str:
    """Return an address at which other nodes reach this one. A pod's name resolves only within that pod."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
            return address
    return name
