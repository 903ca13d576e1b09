"""Lays out the charts of a run's page. Horizontal places are percentages, so that the charts fit any window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import accumulate

from ...model.pace import PARTS, Part, Span
from .plots import round_step

MOST_TICKS = 5
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY_S = 86400

Column = tuple[float, float, Sequence[float]]  # its left and right edges, and its share of each part


def utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S}"


@dataclass(frozen=True)
class TimeAxis:
    start: float
    end: float

    def x(self, time: float) -> float:
        return round(100 * (time - self.start) / max(self.end - self.start, 1), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the places and labels of a few round times since the start."""
        least_s = (self.end - self.start) / MOST_TICKS
        step_s = next((each for each in _TICKS_S if each >= least_s), math.ceil(least_s / _DAY_S) * _DAY_S)
        unit, unit_s = next(pair for pair in (("d", _DAY_S), ("h", 3600), ("min", 60), ("s", 1)) if step_s >= pair[1])
        times = range(0, int(self.end - self.start) + 1, step_s)
        return [(self.x(self.start + each), f"{each // unit_s} {unit}") for each in times]


@dataclass(frozen=True)
class PaceChart:
    unit: str
    levels: list[tuple[float, str]]  # the heights and labels of the grid's lines
    bars: list[tuple[float, float, float, str]]  # each has its left edge, width, height and tooltip


def pace_chart(spans: Sequence[Span], axis: TimeAxis) -> PaceChart:
    rates = [span.steps / max(span.end - span.start, 1) for span in spans]
    units = (("second", 1), ("minute", 60), ("hour", 3600))
    unit, factor = next((pair for pair in units if max(rates) * pair[1] >= 1), units[0])
    step = round_step(max(rates) * factor or 1)
    count = max(math.ceil(max(rates) * factor / step), 1)
    bars = [
        (
            axis.x(span.start),
            round(axis.x(span.end) - axis.x(span.start), 2),
            round(100 * rate * factor / step / count, 1),
            f"{rate * factor:.3g} steps per {unit}, up to step {span.step:,} at {utc(span.end)} UTC",
        )
        for span, rate in zip(spans, rates, strict=True)
    ]
    return PaceChart(unit, [(100 * index / count, f"{index * step:g}") for index in range(count + 1)], bars)


def stacked(columns: Sequence[Column]) -> dict[Part, str]:
    """Return an SVG path for each part, which stacks the columns' shares from the bottom of a square of 100."""
    paths: dict[Part, str] = dict.fromkeys(PARTS, "")
    for left, right, shares in columns:
        edges = [round(100 - 100 * each, 1) for each in accumulate(shares, initial=0.0)]
        for part, bottom, top in zip(PARTS, edges, edges[1:], strict=False):
            paths[part] += f"M{left:g} {bottom:g}V{top:g}H{right:g}V{bottom:g}z" if top != bottom else ""
    return paths


def time_columns(spans: Sequence[Span], axis: TimeAxis) -> list[Column]:
    """Return each span's shares. A span that covers a time in which the job did not run is left lower."""
    wholes = [max(sum(span.seconds), (span.end - span.start) / 2, 0.01) for span in spans]
    return [
        (axis.x(span.start), axis.x(span.end), [each / whole for each in span.seconds])
        for span, whole in zip(spans, wholes, strict=True)
    ]
