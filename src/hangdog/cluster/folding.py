"""Chooses the few nodes of a large job that stand for all the others.

When one rank stops, nearly all the rest end up in a handful of collectives, and differ only in their numbers. Two such
ranks are twins if they wait alike and have come equally far in every group that anyone waits in. A twin adds nothing to
the graph: it is missing from the same operations as the rank that stands for it, and can move exactly when that one
can. So a node of nothing but twins is never unpacked, and its ranks are only named in the report.

Sampling would be simpler, and could miss the one rank that matters. The hole here costs only time: where each rank
waits in a group of its own, no two are twins, and every node is read.
"""

from collections.abc import Collection, Mapping

from ..model.digests import Digest


def fold(
    digests: Mapping[str, Digest], busy: set[str], needed: Collection[str]
) -> tuple[set[str], dict[int, list[int]]]:
    """Return the nodes whose evidence must be read, and a map from their ranks to unread ranks that wait alike."""
    read: set[str] = set()
    first: dict[object, int] = {}
    twins: dict[int, list[int]] = {}
    order = sorted(digests, key=lambda node: (node not in needed, [each.rank for each in digests[node].ranks[:1]]))
    for node in order:
        ranks = digests[node].ranks
        keys = [(each.likeness, *[pair for pair in each.issued if pair[0] in busy]) for each in ranks]
        if ranks and node not in needed and all(key in first for key in keys):
            for key, each in zip(keys, ranks, strict=True):
                twins.setdefault(first[key], []).append(each.rank)
        else:
            read.add(node)
            for key, each in zip(keys, ranks, strict=True):
                first.setdefault(key, each.rank)
    return read, twins
