"""Turns the job's history into plots. A crowd of lines becomes a band, and the culprits keep their own."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from ...model.evidence import Evidence, Series, Snapshot
from ...model.ranks import name_ranks
from ...model.report import Finding

WIDTH, HEIGHT = 420, 130
SAMPLES = 100
MOST_LINES = 16
MOST_CULPRIT_LINES = 8
_METRICS = {  # title, and the size of the unit that it names
    "steps": ("Optimizer steps", 1),
    "batches": ("Batches", 1),
    "rss": ("Memory (GiB)", 2**30),
    "shm": ("Shared memory (GiB)", 2**30),
    "descriptors": ("Open descriptors", 1),
    "gpu-utilisation": ("GPU utilisation (%)", 1),
    "gpu-power": ("GPU power (W)", 1),
    "gpu-memory": ("GPU memory (GiB)", 2**30),
}

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass
class PlotLine:
    name: str
    points: str
    culprit: bool = False


@dataclass
class Plot:
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    quiet_from: float | None
    lines: list[PlotLine] = field(default_factory=list)
    band: str = ""
    culprits: str = ""  # these two are the legend
    others: str = ""
    width: int = WIDTH
    height: int = HEIGHT


def draw(evidence: Evidence, finding: Finding | None) -> list[Plot]:
    by_metric: dict[str, list[Series]] = defaultdict(list)
    for series in evidence.history:
        if series.points:
            by_metric[series.metric].append(series)
    if not by_metric:
        return []
    painter = _Painter(evidence, finding or Finding("unknown", ""))
    return [painter.plot(by_metric[metric], *_METRICS[metric]) for metric in _METRICS if metric in by_metric]


def round_step(span: float) -> float:
    """Return the smallest axis step of 1, 2, 5, 10 and so on that covers `span` in four steps."""
    power = 10.0 ** math.floor(math.log10(span / 4))
    return next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= span)


def _number(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:g}"


class _Painter:
    def __init__(self, evidence: Evidence, finding: Finding) -> None:
        last = evidence.snapshots[-1] if evidence.snapshots else Snapshot()
        times = [pick(series.points)[0] for series in evidence.history if series.points for pick in (min, max)]
        self.end = max(last.time, *times)
        self.span = max(self.end - min(times), 1.0)
        self.quiet_s = evidence.quiet_s
        self.gpu_names = {gpu.uuid: f"{gpu.node} GPU {gpu.index}" for gpu in last.gpus if gpu.index is not None}
        self.ranks = set(finding.ranks)
        self.pids = {process.key for process in finding.processes if process.pid is not None}
        blamed = (one for one in last.processes if one.rank in self.ranks or (one.node, one.pid) in self.pids)
        self.gpus = {uuid for process in blamed for uuid in process.gpus}

    def x(self, time: float) -> float:
        return WIDTH * max(0.0, 1 - (self.end - time) / self.span)

    def x_ticks(self) -> list[Tick]:
        unit, seconds = ("h", 3600) if self.span >= 10800 else ("min", 60) if self.span >= 180 else ("s", 1)
        step = round_step(0.7 * self.span / seconds)
        ago = (index * step for index in range(int(self.span / seconds / step) + 1))
        return [(self.x(self.end - value * seconds), f"-{value:g} {unit}" if value else "report") for value in ago]

    def blamed(self, series: Series) -> bool:
        return series.rank in self.ranks or (series.node, series.pid) in self.pids or series.gpu in self.gpus

    def name(self, group: Sequence[Series]) -> str:
        ranks = {series.rank for series in group if series.rank is not None}
        if not group or len(ranks) == len(group):
            return name_ranks(ranks) if ranks else ""
        one = group[0]
        if len(group) > 1:
            return f"{len(group):,} {'GPUs' if one.gpu else 'nodes' if one.pid is None else 'processes'}"
        return self.gpu_names.get(one.gpu, one.gpu) if one.gpu else f"pid {one.pid}" if one.pid else one.node

    def plot(self, group: Sequence[Series], title: str, unit: int) -> Plot:
        highest = max(value for series in group for _, value in series.points) / unit
        step = round_step(highest if highest > 0 else 1)
        step = max(step, 1) if unit == 1 else step
        steps = max(1, math.ceil(highest / step))
        y_ticks = [(HEIGHT * (1 - index / steps), _number(index * step)) for index in range(steps + 1)]
        plot = Plot(title, self.x_ticks(), y_ticks, self.x(self.end - self.quiet_s) if self.quiet_s else None)

        def trace(points: Iterable[Point]) -> str:
            return " ".join(f"{self.x(t):.1f},{HEIGHT * (1 - v / unit / step / steps):.1f}" for t, v in points)

        def line(series: Series, culprit: bool) -> PlotLine:
            points = series.points[:: len(series.points) // (2 * WIDTH) + 1]
            return PlotLine(self.name([series]), trace((*points, series.points[-1])), culprit)

        culprits = [series for series in group if self.blamed(series)]
        others = [series for series in group if not self.blamed(series)]
        if len(culprits) > MOST_CULPRIT_LINES:
            culprits, others = [], list(group)
        plot.culprits, plot.others = self.name(culprits), self.name(others)
        if len(others) > MOST_LINES:
            lows, middles, highs = self.spread(others)
            plot.band = trace([*highs, *reversed(lows)])
            plot.lines.append(PlotLine("median", trace(middles)))
            plot.others += " (median and range)"
        else:
            plot.lines += [line(series, False) for series in others]
        plot.lines += [line(series, True) for series in culprits]
        return plot

    def spread(self, group: Sequence[Series]) -> list[list[Point]]:
        """Return the least, median and greatest value of a group of series, at evenly spaced times."""
        grid = [self.end - self.span * index / SAMPLES for index in range(SAMPLES, -1, -1)]
        columns: list[list[float]] = [[] for _ in grid]
        for points in (sorted(series.points) for series in group):
            index = bisect_left(grid, points[0][0])
            for (start, before), (stop, after) in pairwise(points):
                while grid[index] < stop:
                    columns[index].append(before + (after - before) * (grid[index] - start) / (stop - start))
                    index += 1
            columns[index].append(points[-1][1])
        filled = [(time, column) for time, column in zip(grid, columns, strict=True) if column]
        return [[(time, pick(column)) for time, column in filled] for pick in (min, median, max)]
