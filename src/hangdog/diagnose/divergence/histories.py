"""Finds the first collective at which two ranks' histories differ, which may be long before the hang."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.collectives import Membership, Site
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
    for mine in one.representative.memberships:
        if (yours := theirs.get(mine.group)) and (difference := _in_one_group(one, mine, other, yours)):
            yield difference


def _in_one_group(one: RankGroup, mine: Membership, other: RankGroup, yours: Membership) -> Difference | None:
    if not (mine.history and yours.history):
        return None
    my_sites, your_sites = mine.history.by_number(), yours.history.by_number()
    shared = set(mine.history.sites) & set(yours.history.sites)
    queued = (each.seq for each in (*mine.pending, *yours.pending) if each.on_gpu and not each.is_transfer)
    last = min(mine.history.last, yours.history.last, *queued)
    for number in sorted(my_sites.keys() & your_sites.keys()):
        a, b = my_sites[number], your_sites[number]
        went_on = number < last or (_has_transferred_since(mine, number) and _has_transferred_since(yours, number))
        # One call may be written twice, for the rank that sends and for those that receive.
        by_design = a.name == b.name and a not in shared and b not in shared and went_on
        if a != b and a.stack and b.stack and not by_design:
            oldest = max(min(my_sites), min(your_sites))
            return Difference(number, ((one, a), (other, b)), max(last - number, 0), number == oldest > 1)
    return None


def _has_transferred_since(membership: Membership, number: int) -> bool:
    """Return whether a rank has finished that collective, and a send or a receive is the latest that it finished."""
    waits_in_it = any(each.seq <= number and not each.is_transfer for each in membership.pending)
    return not waits_in_it and any(each.is_transfer for each in membership.finished[-1:])
