"""Summarises which way the ranks were seen to go at one branch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from ...model.base import Frame
from ...model.branches import SOME, Ways
from ...model.processes import Loader, Process

USUAL_TIMES = 8  # a way that was taken once is rare beside one that was taken so often
MANY_VISITS = 50


@dataclass(frozen=True)
class BranchTrace:
    """Records which ranks took an unusual arm of one `if` or loop. If `takers` is empty, no rank stands out."""

    takers: tuple[Process, ...] = ()  # those that went the way that stands out
    entered: bool = True  # that way
    times: int = SOME  # at most
    others: tuple[Process, ...] = ()  # those that came there and never went that way
    steady: bool = False  # the takers never went the other way
    mixed: bool = False  # they are seen to have gone the other way too
    by_all: bool = False  # several ranks were asked, and all are takers
    alike: bool = False  # every rank is seen to have gone only one way, and the same
    ran_out: bool = False  # at a loop: the takers' loaders are seen to have had no more batches
    brief: bool = False  # but on few visits, and Python 3.11 misses the first ones

    @property
    def differs(self) -> bool:
        return bool(self.takers and self.others)


def ways_by_branch(processes: Iterable[Process]) -> dict[tuple[str, int], list[tuple[Process, Ways]]]:
    found = defaultdict(list)
    for process in processes:
        for file, all_ways in process.ways.items():
            for ways in all_ways:
                found[file, ways.line].append((process, ways))
    return found


def of_branch(seen: Sequence[tuple[Process, Ways]], ranks: int) -> BranchTrace:
    """Return which processes took an unusual arm of an `if`, given their counts of each arm and the rank total."""
    traces = [_of_way(seen, entered) for entered in (True, False)]
    if standing_out := [each for each in traces if each.takers]:
        best = min(standing_out, key=lambda each: (not each.others, each.steady, len(each.takers)))
        return replace(best, by_all=len(best.takers) == ranks > 1)
    alike = len(seen) == ranks and any(len(each.others) == ranks for each in traces)
    return BranchTrace(
        alike=alike, brief=all(max(ways.entered or 0, ways.passed or 0) < MANY_VISITS for _, ways in seen)
    )


def _of_way(seen: Sequence[tuple[Process, Ways]], entered: bool) -> BranchTrace:
    counts = [(p, ways.entered, ways.passed) if entered else (p, ways.passed, ways.entered) for p, ways in seen]
    others = tuple(process for process, times, _ in counts if times == 0)
    took = [(process, times, rest) for process, times, rest in counts if times]
    if not others:
        took = [each for each in took if _is_rare(each[1], each[2])]
    times = [each[1] for each in took]
    steady = all(rest == 0 for _, _, rest in took)
    most, mixed = SOME if SOME in times else max(times, default=0), all(rest for _, _, rest in took)
    return BranchTrace(tuple(each[0] for each in took), entered, most, others, steady=steady, mixed=mixed)


def _is_rare(times: int, rest: int | None) -> bool:
    """Return whether an `if`'s arm, run `times` times, is rare beside the other, run `rest` times.

    A count of -1 means at least once, since Python may have dropped a count of one.
    """
    return (times == 1 and rest == SOME) or (times in (1, SOME) and (rest or 0) >= USUAL_TIMES)


def of_loop(loop: Frame, processes: Sequence[Process]) -> BranchTrace:
    """Return which processes had fewer batches in a loop, judged by the DataLoaders that it goes over.

    A loop in a shared function goes over several loaders, and one behind a generator is further out on their stacks.
    """
    alike: dict[object, dict[int, tuple[Process, Loader]]] = defaultdict(dict)
    for process in processes:
        for loader in process.progress.loaders if process.progress else ():
            if any((each.file, each.line) == (loop.file, loop.line) for each in loader.iterated):
                alike[loader.created, loader.iterated][id(process)] = (process, loader)
    traces = [_of_loader(list(pairs.values()), len(processes)) for pairs in alike.values()]
    return next((each for each in traces if each.takers), BranchTrace(alike=any(each.alike for each in traces)))


def _of_loader(pairs: Sequence[tuple[Process, Loader]], ranks: int) -> BranchTrace:
    sizes = [_size(loader) for _, loader in pairs]
    longest = max(*(size or 0 for size in sizes), *(loader.served for _, loader in pairs))
    is_short = [
        size is not None and size < longest and size <= pair[1].total for pair, size in zip(pairs, sizes, strict=True)
    ]
    short = list(compress(pairs, is_short))
    rest = tuple(process for (process, _), size in zip(pairs, sizes, strict=True) if size in (None, longest))
    if short and rest:
        ran_out = all(loader.state == "exhausted" or loader.length for _, loader in short)
        return BranchTrace(tuple(process for process, _ in short), entered=False, others=rest, ran_out=ran_out)
    return BranchTrace(alike=sizes == [longest] * ranks)


def _size(loader: Loader) -> int | None:
    """Return the number of batches in one pass of a loader, or None if that is not known."""
    if loader.state == "exhausted":
        return loader.served
    return loader.length or loader.served_before
