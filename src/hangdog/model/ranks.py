"""Formats sets of ranks as text."""

from collections.abc import Iterable
from itertools import groupby

MOST_RUNS = 6
NUMBERED = "Nothing states the ranks, so they are numbered here by process id, or else in order of appearance."


def rank_list(ranks: Iterable[int]) -> str:
    """Format ranks as ranges, such as `0-411, 413-16383`, cut short where there are too many to read."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:MOST_RUNS])
    rest = sum(map(len, runs[MOST_RUNS:]))
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks with their noun, such as `rank 2` or `ranks 0-1, 3`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {rank_list(distinct)}"
