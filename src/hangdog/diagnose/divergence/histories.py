"""The first collective at which two ranks' histories differ, which may be long before the one that they hang in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...model.collectives import History, Site
from .parties import Party


@dataclass(frozen=True)
class Difference:
    number: int
    calls: tuple[tuple[Party, Site], tuple[Party, Site]]
    paired_since: int  # how many collectives both have issued after it
    is_oldest: bool  # the records go back no further, so the first may be earlier


def first_difference(parties: Sequence[Party]) -> Difference | None:
    """Between the largest party and another. Of several groups, the one in which they have been apart for longest."""
    found = [difference for party in parties[:-1] for difference in _in_each_group(party, parties[-1])]
    return max(found, key=lambda each: each.paired_since, default=None)


def _in_each_group(one: Party, other: Party) -> Iterator[Difference]:
    theirs = {each.group: each.history for each in other.speaker.memberships}
    for membership in one.speaker.memberships:
        mine, yours = membership.history, theirs.get(membership.group)
        if mine and yours and (number := _first_number(mine, yours)) is not None:
            calls = ((one, mine.by_number()[number]), (other, yours.by_number()[number]))
            oldest = max(min(mine.by_number()), min(yours.by_number()))
            yield Difference(number, calls, min(mine.last, yours.last) - number, number == oldest > 1)


def _first_number(one: History, other: History) -> int | None:
    mine, yours = one.by_number(), other.by_number()
    shared, last = set(one.sites) & set(other.sites), min(one.last, other.last)
    for number in sorted(mine.keys() & yours.keys()):
        a, b = mine[number], yours[number]
        # One call may be written twice, for the rank that sends and for those that receive.
        by_design = a.name == b.name and a not in shared and b not in shared and number < last
        if a != b and a.stack and b.stack and not by_design:
            return number
    return None
