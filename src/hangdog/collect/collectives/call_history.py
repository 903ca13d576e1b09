"""Reduces a rank's Flight Recorder entries to where in the job's code each collective was issued."""

from collections.abc import Iterable
from itertools import groupby

from ...libraries import identifying_frames
from ...model.base import Stack
from ...model.collectives import UNRECORDED, History, Site

MOST_SITES = 64
MOST_RUNS = 600


def history_of(calls: Iterable[tuple[int, str, Stack]]) -> History | None:
    """Run-length encode a rank's (sequence number, name, stack) collectives, perhaps without the oldest ones."""
    by_number = {number: (name, stack) for number, name, stack in calls}
    if not any(stack for _, stack in by_number.values()):
        return None
    cut = {call: Site(call[0], identifying_frames(call[1])) for call in set(by_number.values())}
    last = max(by_number)
    numbers = range(last, max(min(by_number), last - 2 * len(by_number)) - 1, -1)
    sites: dict[Site, int] = {}
    runs: list[tuple[int, int]] = []
    for site, run in groupby(cut[by_number[number]] if number in by_number else None for number in numbers):
        if len(runs) == MOST_RUNS or (len(sites) == MOST_SITES and site and site not in sites):
            break
        runs.append((sites.setdefault(site, len(sites)) if site else UNRECORDED, len(list(run))))
    return History(last, tuple(sites), tuple(reversed(runs)))
