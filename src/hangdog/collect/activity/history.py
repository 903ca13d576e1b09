"""Keeps samples of progress, memory and GPUs over the job's life, in bounded space."""

import os
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ...model.evidence import Series
from ...model.gpus import Gpu
from ...probe import wire
from ..kernel import machine, procfs
from ..probe_client.probes import Page

MOST_POINTS = 64
RECENT_POINTS = 64
ENDED_KEPT = 48
LEAST_HEALTHY_SAMPLES = 3

_Key = tuple[str, int | str | None]


class _Track:
    """Stores one metric's samples in bounded space: every nth and the latest, with n doubled whenever it is full."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.points: list[tuple[float, float]] = []
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_POINTS)
        self._every = 1
        self._count = 0

    def add(self, when: float, value: float) -> None:
        if self._count % self._every != 1 % self._every and len(self.points) > 1:
            self.points.pop()  # the one before was kept only for being the latest
        self.points.append((round(when, 2), value))
        self._recent.append(self.points[-1])
        self._count += 1
        if len(self.points) > MOST_POINTS:
            self.points, self._every = self.points[::2], self._every * 2

    def detailed(self) -> tuple[tuple[float, float], ...]:
        """Return the thinned (time, value) samples plus all recent ones, so that a late leak is not missed."""
        start = self._recent[0][0]
        return (*(point for point in self.points if point[0] < start), *self._recent)


class UsageHistory:
    def __init__(self, node: str) -> None:
        self._node = node
        self._tracks: dict[_Key, _Track] = {}
        self._ended: dict[_Key, _Track] = {}
        self._healthy_power: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT_POINTS))

    def sample(self, pages: Iterable[Page], trainers: list[Page], gpus: Iterable[Gpu], memory: int | None) -> None:
        now, before = time.time(), self._tracks
        self._tracks = {}

        def add(metric: Any, value: float | None, **owner: Any) -> None:
            if value is not None:
                key = (metric, owner.get("pid") or owner.get("gpu"))
                track = before.pop(key) if key in before else _Track(Series(metric, (), self._node, **owner))
                self._tracks[key] = track
                track.series.rank = owner.get("rank")
                track.add(now, value)

        for page in pages:
            add("rss", procfs.resident_bytes(page.pid) or None, pid=page.pid, rank=page.notes.get("rank"))
        for page in trainers:
            owner = {"pid": page.pid, "rank": page.notes.get("rank")}
            add("steps", page.counters[wire.STEPS], **owner)
            add("batches", page.counters[wire.BATCHES] or None, **owner)
            add("descriptors", _open_descriptors(page.pid), **owner)
        shared = machine.shared_memory()
        add("shm", shared.used if shared else None)
        add("memory", memory)
        for gpu in gpus:
            add("gpu-utilisation", gpu.utilisation, gpu=gpu.uuid)
            add("gpu-power", gpu.power_w, gpu=gpu.uuid)
            add("gpu-memory", gpu.memory_used, gpu=gpu.uuid)
        self._ended = dict([*self._ended.items(), *before.items()][-ENDED_KEPT:])

    def note_healthy(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            if gpu.power_w is not None:
                self._healthy_power[gpu.uuid].append(gpu.power_w)

    def healthy_power_w(self, uuid: str) -> float | None:
        samples = self._healthy_power.get(uuid, ())
        return statistics.median(samples) if len(samples) >= LEAST_HEALTHY_SAMPLES else None

    def current(self) -> list[Series]:
        """Return the usage time series of the processes and GPUs that still exist, with every recent sample."""
        return [replace(track.series, points=track.detailed()) for track in self._tracks.values()]

    def series(self) -> tuple[Series, ...]:
        tracks = (self._ended | self._tracks).values()
        for track in tracks:
            track.series.points = tuple(track.points)
        return tuple(track.series for track in tracks)

    def rate(self, pid: int) -> float | None:
        track = self._tracks.get(("steps", pid))
        if not track or len(track.points) < 2:
            return None
        (then, before), (now, after) = track.points[-3:][0], track.points[-1]
        return (after - before) / (now - then) if now > then else None


def _open_descriptors(pid: int) -> int | None:
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return None
