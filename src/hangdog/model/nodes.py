"""Names nodes. A node is what one supervisor watches: `gpu7`, or `gpu7#3` where several may share a host."""

from collections.abc import Iterable

from .base import Record

MOST_NAMED = 5


class Launch(Record):
    """Holds the ranks and rendezvous address that a node's launcher was given, known before any rank exists."""

    ranks: tuple[int, ...] = ()  # that it is to run; empty where the rendezvous decides
    address: str = ""  # at which it is to meet the others


def node_name(host: str, place: int | str | None) -> str:
    return host if place is None else f"{host}#{place}"


def host_of(node: str) -> str:
    """Return the host name in a node's name, such as `gpu7` for `gpu7#3`, which is what the scheduler knows it by."""
    return node.partition("#")[0]


def name_nodes(nodes: Iterable[str]) -> str:
    """List nodes for a message, such as `gpu1, gpu2 and 30 more`."""
    names = sorted(set(nodes))
    rest = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
