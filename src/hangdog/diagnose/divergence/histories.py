"""Finds the first collective at which two ranks' histories differ, which may be long before the hang."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.collectives import History, Site
from .rank_groups import RankGroup


@dataclass(frozen=True)
class Difference:
    number: int
    calls: tuple[tuple[RankGroup, Site], tuple[RankGroup, Site]]
    paired_since: int  # how many collectives both have come to after it, without those that a GPU only has queued
    is_oldest: bool  # the records go back no further, so the first may be earlier


def first_difference(groups: Sequence[RankGroup]) -> Difference | None:
    """Return the earliest collective that the largest group of ranks and another issued from different lines."""
    found = [difference for group in groups[:-1] for difference in _in_each_group(group, groups[-1])]
    return max(found, key=lambda each: each.paired_since, default=None)


def _in_each_group(one: RankGroup, other: RankGroup) -> Iterator[Difference]:
    theirs = {each.group: each for each in other.representative.memberships}
    for membership in one.representative.memberships:
        peer = theirs.get(membership.group)
        if peer and membership.history and peer.history:
            queued = [each.seq for each in (*membership.pending, *peer.pending) if each.on_gpu and not each.is_transfer]
            if difference := _in_one_group(one, membership.history, other, peer.history, queued):
                yield difference


def _in_one_group(
    one: RankGroup, mine: History, other: RankGroup, yours: History, queued: list[int]
) -> Difference | None:
    my_sites, your_sites = mine.by_number(), yours.by_number()
    shared, last = set(mine.sites) & set(yours.sites), min(mine.last, yours.last)
    for number in sorted(my_sites.keys() & your_sites.keys()):
        a, b = my_sites[number], your_sites[number]
        # One call may be written twice, for the rank that sends and for those that receive.
        by_design = a.name == b.name and a not in shared and b not in shared and number < last
        if a != b and a.stack and b.stack and not by_design:
            oldest = max(min(my_sites), min(your_sites))
            paired_since = max(min([last, *queued]) - number, 0)
            return Difference(number, ((one, a), (other, b)), paired_since, number == oldest > 1)
    return None
