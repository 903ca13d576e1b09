"""Tells when memory or descriptors grow steadily towards a limit, with who grows and how long is left."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..model.evidence import Series
from ..model.health import Health, Trainer
from ..model.notices import Notice
from ..model.units import duration, size
from .words import name, ranks_of

PARTS = 4
LEAST_POINTS = 8
LEAST_SPAN_S = 20.0
FORESIGHT = 10  # a trend is not carried further than this many times as long as it has been seen
LEAST_SHARE = 0.02  # of the limit

Points = Sequence[tuple[float, float]]


class Trend(NamedTuple):
    start: float
    grown: float
    per_minute: float
    left_s: float


def trend(points: Points, limit: float) -> Trend | None:
    """Return the growth rate and time left if the (time, value) points rise steadily and will soon reach `limit`."""
    count = len(points)
    while count >= LEAST_POINTS:
        found = _steady(points[-count:], limit)
        # Below an earlier peak it is only the next tooth of a saw, as when workers are restarted each epoch.
        if found and points[-1][1] > max((value for _, value in points[:-count]), default=0):
            return found
        count = count * 2 // 3
    return None


def _steady(points: Points, limit: float) -> Trend | None:
    count, span_s = len(points), points[-1][0] - points[0][0]
    parts = (points[count * index // PARTS : count * (index + 1) // PARTS] for index in range(PARTS))
    troughs = [min(part, key=lambda point: point[1]) for part in parts]
    troughs.append(min(points[-2:], key=lambda point: point[1]) if count >= 3 * PARTS else points[-1])
    if span_s < LEAST_SPAN_S or any(b[0] <= a[0] for a, b in pairwise(troughs)):
        return None
    grown = troughs[-1][1] - troughs[0][1]
    rate = grown / (troughs[-1][0] - troughs[0][0])
    if grown < LEAST_SHARE * limit or any((b[1] - a[1]) / (b[0] - a[0]) < rate / 2 for a, b in pairwise(troughs)):
        return None
    left_s = max(0.0, limit - points[-1][1]) / rate
    return Trend(points[0][0], grown, rate * 60, left_s) if left_s <= FORESIGHT * span_s else None


def find(health: Health) -> Iterator[Notice]:
    for series in health.history:
        owner = next((t for t in health.trainers if t.pid == series.pid or series.gpu in t.gpus), None)
        limit = _limit(health, series, owner)
        found = trend(_since(series, health.since), limit) if limit else None
        if not found or not limit:
            continue
        amount: Callable[[float], str] = size
        if series.metric == "memory":
            what, who, fix = "memory", _memory_grower(health, found), "Look for tensors or samples that are kept."
        elif series.metric == "shm":
            what, who = "shared memory", _shared_memory_holder(health, found)
            fix = "Look for batches that are kept, or give /dev/shm more room."
        elif series.metric == "descriptors":
            what, who, amount = "file descriptors", name([owner] if owner else []), lambda count: f"{count:.0f}"
            fix = "Look for files or batches that are kept, or raise `ulimit -n`."
        else:
            what, who = "GPU memory", name([owner] if owner else [])
            fix = "Look for tensors that are kept with their graph, such as a loss without `.item()`."
        yield Notice(
            "running-out",
            f"{what} will run out in about {duration(found.left_s)} at this rate: {amount(series.points[-1][1])} of "
            f"{amount(limit)} in use, growing by {amount(found.per_minute)} a minute in {who}.",
            fix,
            ranks=ranks_of([owner] if owner else []),
            key=series.metric,
        )


def _limit(health: Health, series: Series, owner: Trainer | None) -> int | None:
    if series.metric == "memory":
        return health.memory_limit
    if series.metric == "shm":
        return health.shared_memory_limit
    if owner and series.metric == "descriptors":
        return owner.descriptor_limit
    return health.gpu_memory_limits.get(series.gpu or "") if owner and series.metric == "gpu-memory" else None


def _since(series: Series, start: float) -> Points:
    return series.points[bisect_left(series.points, (start,)) :]


def _memory_grower(health: Health, found: Trend) -> str:
    recent = ((series.pid, _since(series, found.start)) for series in health.history if series.metric == "rss")
    grown = {pid: points[-1][1] - points[0][1] for pid, points in recent if points}
    own = [grown.get(trainer.pid, 0) for trainer in health.trainers]
    workers = [sum(grown.get(pid, 0) for pid in trainer.workers) for trainer in health.trainers]
    if max(sum(own), sum(workers)) >= found.grown / 3:
        if sum(workers) > sum(own):
            return f"the loader workers of {_largest(health, workers)}"
        return _largest(health, own)
    pid, most = max(grown.items(), key=lambda pair: pair[1], default=(None, 0))
    # A forked worker that copies its parent's pages takes more memory, though its resident size stays the same.
    return f"process {pid}" if most >= found.grown / 3 else "pages that forked workers copy, or outside the job"


def _shared_memory_holder(health: Health, found: Trend) -> str:
    held = [float(trainer.shared_memory) for trainer in health.trainers]
    return _largest(health, held) if sum(held) >= found.grown / 2 else "files in /dev/shm that the job has not mapped"


def _largest(health: Health, amounts: list[float]) -> str:
    return name([each for each, amount in zip(health.trainers, amounts, strict=True) if amount >= max(amounts) / 2])
