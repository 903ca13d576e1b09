"""All that one supervisor can see of one attempt of the job, put together as evidence."""

import os
import time
from collections.abc import Collection, Sequence

from ..collect import cgroup, nccl_ras, procfs
from ..collect.gpu_use import GpuUse
from ..collect.history import History
from ..collect.job import JobReader
from ..collect.nvml import GpuWatcher
from ..collect.probes import Probes
from ..model.events import AnyEvent, NcclOutlier, OomKill, Xid
from ..model.evidence import FORMAT, Evidence, Snapshot
from ..model.gpus import GpuReading, load_of
from ..warnings.monitor import HealthMonitor
from .activity import Activity
from .child import Parent

GPU_ANSWER_S = 2.0


class Node:
    def __init__(
        self, name: str, probes: Probes, gpus: GpuWatcher, parent: Parent, outside: Collection[str] = ()
    ) -> None:
        self.name = name
        self.probes = probes
        self.started = time.time()
        self.top = 0
        self._gpu_use = GpuUse(probes)
        self.activity = Activity(probes, self._gpu_use)
        self.history = History(name)
        self.health = HealthMonitor(probes, self.history)
        self._progress_sampled = 0
        self._outliers: list[NcclOutlier] = []
        self._gpus = gpus
        self._parent = parent
        self._reader = JobReader(name, probes, self.started, outside=procfs.channels(os.getpid()).union(outside))
        self._xids: tuple[Xid, ...] = ()
        memory = cgroup.memory(os.getpid())
        self._oom_kills_before = memory.oom_kills if memory else None

    def pids(self) -> list[int]:
        witness = self._parent.witness
        found = procfs.descendants(os.getpid(), spare=[self._gpus.pid or 0, (witness and witness.pid) or 0])
        return sorted(found, key=lambda pid: pid != self.top)

    def sample(self) -> None:
        trainers = self.activity.trainers()
        before, self._progress_sampled = self._progress_sampled, sum(page.progress for page in trainers)
        moved = self._progress_sampled > before
        gpus = self._read_gpus(insist=moved and not before).gpus
        if moved or not self.activity.ever_progressed:
            self.history.note_healthy(gpu for gpu in gpus if moved or load_of(gpu) == "working")
        self.health.sample(trainers, gpus, self._gpu_use.in_use(), moved)

    def _read_gpus(self, insist: bool) -> GpuReading:
        reading = self._gpus.sample(GPU_ANSWER_S)
        for gpu in reading.gpus:
            gpu.healthy_power_w = self.history.healthy_power_w(gpu.uuid)
        self._gpu_use.update(reading.gpus, self.pids, insist)
        return reading

    def look(self, thorough: bool = False, stalled: bool = False) -> Snapshot:
        self._reader.exits = dict(self._parent.reaped)
        reading, pids = self._read_gpus(insist=thorough), self.pids()
        spinning = [pid for pid in pids if self._gpu_use.loads([pid]) - {"working"}]
        snapshot = self._reader.look(pids, thorough=thorough, stalled=stalled, spinning=spinning)
        self._xids = tuple(xid for xid in reading.events if xid.time >= self.started)
        snapshot.gpus, snapshot.gaps = reading.gpus, snapshot.gaps + reading.gaps
        self._gpu_use.add_to(snapshot)
        on_gpus = [process.pid for process in snapshot.processes if process.gpus and not process.exit]
        self._outliers = nccl_ras.outliers(on_gpus, self.name) if stalled else []
        return snapshot

    def evidence(self, snapshots: Sequence[Snapshot], quiet_s: float | None, overdue: bool = False) -> Evidence:
        return Evidence(
            format=FORMAT,
            origin="run",
            snapshots=tuple(snapshots),
            events=(*self._xids, *self._outliers, *self._oom_kills()),
            sources=self._reader.sources(snapshots),
            history=self.history.series(),
            quiet_s=quiet_s,
            overdue=overdue,
        )

    def _oom_kills(self) -> tuple[AnyEvent, ...]:
        memory = cgroup.memory(os.getpid())
        if not memory or self._oom_kills_before is None or (memory.oom_kills or 0) <= self._oom_kills_before:
            return ()
        return (OomKill(time=time.time(), node=self.name, limit=memory.limit),)
