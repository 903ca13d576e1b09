"""Defines the short summary of each node from which the leader of a large job chooses the nodes to read in full."""

from .base import Record

EVERYONE = ""  # in place of a group's key


class RankDigest(Record, array_like=True):
    rank: int
    likeness: int  # equal for ranks that wait alike in every respect that a verdict or a rule depends on
    issued: tuple[tuple[str, int | None], ...]  # in each of its groups


class Digest(Record):
    ranks: tuple[RankDigest, ...] = ()  # empty unless all that the node does is wait in recorded collectives
    busy_groups: tuple[str, ...] = ()  # in which one of its ranks has an unfinished operation
    whole_groups: tuple[str, ...] = ()  # whose members one of its waits tells apart, as a send does
    trace: int = 0  # the same in two looks if its ranks did not move between them
