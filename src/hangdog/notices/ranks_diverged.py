"""Tells of ranks that no longer train one model: replicas or learning rates differ, or collectives pair wrongly."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import cast

from ..collect.source.reader import SourceReader
from ..model.notices import Notice
from ..model.ranks import name_ranks
from ..model.samples import RankSample
from ..model.training import Weights, WeightSample
from . import guilty_lines, latent_hang
from .words import at, locate, quoted

KIND = "ranks-diverged"
TOLERANCE = 1e-5  # Unlike hardware may round the same update differently.
LEAST_STEPS = 16  # for which a difference must last in a job that still runs
SAME_TIME_S = 2.0
MOST_COMPARED = 64  # ranks whose collectives are compared with the first one's

_FIX_START = "Set the weights before the model is wrapped in DDP, or set them alike on every rank."
_FIX_BYPASS = "Call the DDP wrapper, not the module inside it."
_FIX_STEP = "Make every rank take the same updates: all_reduce any decision to skip or change one before acting on it."


@dataclass
class _Row:
    """The samples that the ranks of a group took after the same step of one optimizer."""

    step: int
    samples: dict[int, WeightSample]  # by rank

    def values(self, column: int | str) -> dict[int, float]:
        """Return by rank a field of the samples, or the magnitude of one weight. It is empty unless all have one."""
        found = {
            rank: each.magnitudes[column] if isinstance(column, int) else getattr(each, column)
            for rank, each in self.samples.items()
        }
        return {} if None in found.values() else cast(dict[int, float], found)

    def outliers(self, column: int | str) -> list[int]:
        """Return the ranks that differ from the majority, or all of them if there is none."""
        values = self.values(column)
        usual = median_low(values.values() or [0])
        odd = [rank for rank, value in values.items() if not math.isclose(value, usual, rel_tol=TOLERANCE)]
        return odd if 2 * len(odd) < len(values) else list(values)


def find(ranks: Sequence[RankSample], reader: SourceReader) -> Iterator[Notice]:
    if any(each.training.joins for each in ranks):  # Under Join, ranks fall behind and shadow collectives by design.
        return
    groups: dict[object, dict[int, Weights]] = defaultdict(dict)
    for each in ranks:
        for weights in each.training.weights:
            if each.rank is not None and len(weights.replicas or weights.shards) > 1:
                groups[weights.names, weights.serial, weights.replicas, weights.shards][each.rank] = weights
    by_rank = {each.rank: each for each in ranks if each.rank is not None}
    for group in groups.values():
        # After torchrun has restarted the ranks, another node's samples may still be those of the old ones.
        began, last = zip(*(each.sampled for each in group.values()), strict=True)
        if max(began) <= min(last) + SAME_TIME_S and not any(each.is_local for each in group.values()):
            comparison = _Comparison(group, by_rank, reader)
            yield from comparison.of_samples() if len(group) > 1 else ()
            yield from comparison.of_last_steps()
    for other in ranks[1 :: 1 + len(ranks) // MOST_COMPARED]:
        yield from _mispaired(ranks[0], other, reader)


class _Comparison:
    """Compares the ranks that share one optimizer's weights."""

    def __init__(self, group: dict[int, Weights], ranks: dict[int, RankSample], reader: SourceReader) -> None:
        self._group, self._reader = group, reader
        self._weights, first = next(iter(group.values())), ranks[min(group)]
        self._members = [ranks[rank] for rank in self._weights.replicas or self._weights.shards if rank in ranks]
        self._has_finished = all(each.training.has_finished for each in self._members)
        self._code = ranks[min(ranks)].training.code if ranks[min(ranks)].training.code.steps else first.training.code
        self._resumed_at = first.resumed_at
        taken = {rank: {each.number: each for each in weights.samples} for rank, weights in group.items()}
        self._rows = [
            _Row(self._resumed_at + each.step, {rank: own[each.number] for rank, own in taken.items()})
            for each in self._weights.samples
            if all(each.number in own for own in taken.values())
        ]

    def _differing(self, column: int | str) -> list[_Row]:
        """Return the rows in which the ranks differ, or none if they later became equal again, as by averaging."""
        rows = [row for row in self._rows if row.values(column)]
        differing = [row for row in rows if row.outliers(column)]
        later = (row for row in rows if differing and row.step > differing[0].step)
        return [] if any(len(set(row.values(column).values())) == 1 for row in later) else differing

    def _lasts(self, rows: list[_Row]) -> bool:
        steps = [row.step for row in rows]
        return bool(steps) and (self._has_finished or max(steps) - min(steps) >= LEAST_STEPS)

    def _since(self, row: _Row) -> str:
        before = max((each.step for each in self._rows if each.step < row.step), default=None)
        return f"step {row.step}" + (f" (not yet at step {before})" if before and before < row.step - 1 else "")

    def of_samples(self) -> Iterator[Notice]:
        columns = range(len(self._weights.names) if self._weights.replicas else 0)
        weights = {column: rows for column in columns if (rows := self._differing(column))}
        rates, batches = self._differing("rate"), self._batches_apart()
        if self._lasts([row for rows in weights.values() for row in rows]):
            column = min(weights, key=lambda each: weights[each][0].step)
            first, names = weights[column][0], [self._weights.names[each] for each in weights]
            blamed = first.outliers(column)
            summary = f"the weights of {self._who(blamed)} after {self._since(first)}: {quoted(names)}."
        elif self._lasts(rates):
            first, blamed, rates = rates[0], rates[0].outliers("rate"), []
            summary = f"the learning rates of {self._who(blamed)} at {self._since(first)}."
        elif self._lasts(batches) and (skips := latent_hang.guards_on_the_loss(self._reader, self._code)):
            summary = (
                f"gradients of different batches are averaged from {self._since(batches[0])}: {_lead(batches[0])}."
            )
            yield Notice(KIND, summary, _FIX_STEP, batches[0].step, _ahead(batches[0]), list(skips))
            return
        else:
            return
        is_from_start = first is self._rows[0] and not rates
        if any(each.is_bypassed for each in self._group.values()):
            summary += " No forward pass has gone through the DDP wrapper, so no gradient is averaged."
            fix, lines = _FIX_BYPASS, guilty_lines.forward_calls(self._reader, self._code)
        else:
            lines = guilty_lines.of_first_weights(self._reader, self._code) if is_from_start else ()
            fix, lines = _FIX_START if lines else _FIX_STEP, lines or guilty_lines.of_updates(self._reader, self._code)
        summary += f" Their learning rates differ at step {rates[0].step}." if rates else ""
        if batches and batches[0].step <= first.step:
            summary, blamed = f"{summary} At step {batches[0].step}, {_lead(batches[0])}.", _ahead(batches[0])
        yield Notice(KIND, summary, fix, first.step, blamed, list(lines))

    def _who(self, blamed: list[int]) -> str:
        return f"{name_ranks(blamed)} differ" + (" from the others'" if len(blamed) < len(self._group) else "")

    def _batches_apart(self) -> list[_Row]:
        """Return the rows in which ranks that began together had taken other numbers of batches for as many passes."""
        rows = [row for row in self._rows if row.values("batches")]
        if not rows or rows[0].outliers("batches") or any(row.outliers("backwards") for row in rows):
            return []
        return [row for row in rows if len(set(row.values("batches").values())) > 1]

    def of_last_steps(self) -> Iterator[Notice]:
        """Yield a notice if the replicas have finished after different numbers of updates."""
        idle = (each for each in self._members if each.steps == each.resumed_at and each.rank is not None)
        steps = {each.rank or 0: 0 for each in idle} | {rank: each.steps for rank, each in self._group.items()}
        fewest, most = min(steps.values()), max(steps.values())
        if self._has_finished and self._weights.replicas and fewest < most:
            behind = [rank for rank, count in steps.items() if count == fewest]
            summary = f"the replicas have ended apart: {name_ranks(behind)} took {fewest} of {most} optimizer steps."
            lines = guilty_lines.of_updates(self._reader, self._code)
            yield Notice(KIND, summary, _FIX_STEP, self._resumed_at + fewest + 1, behind, list(lines))


def _ahead(row: _Row) -> list[int]:
    batches = row.values("batches")
    return [rank for rank, count in batches.items() if count == max(batches.values())]


def _lead(row: _Row) -> str:
    batches = row.values("batches").values()
    return f"{name_ranks(_ahead(row))} had taken {max(batches)} batches and another rank {min(batches)}"


def _mispaired(one: RankSample, other: RankSample, reader: SourceReader) -> Iterator[Notice]:
    """Yield a notice if one rank has run ahead by a call, so that all_reduces from different lines met."""
    ours, theirs = ({n: each.training.sites[site] for n, site in each.training.reduces} for each in (one, other))
    paired = {site for number, site in ours.items() if theirs.get(number) == site}
    for number, site in ours.items():
        met = theirs.get(number, site)
        is_shifted = ours.get(number + 1) == met or theirs.get(number + 1) == site
        if (
            site != met
            and is_shifted
            and {site, met} <= paired
            and not guilty_lines.are_alternatives(reader, site, met)
        ):
            own, its = (next((frame for frame in a if frame not in b), a[0]) for a, b in ((site, met), (met, site)))
            yield Notice(
                KIND,
                f"all_reduce number {number} paired up from different lines: rank {one.rank}{at((own,))} with rank "
                f"{other.rank}{at((its,))}. Each has met its own line at other times.",
                "Make every rank issue the same collectives in the same order, whatever its data.",
                max(one.steps, other.steps),
                [one.rank or 0, other.rank or 0],
                [*locate((own,)), *locate((its,))],
            )
            return
