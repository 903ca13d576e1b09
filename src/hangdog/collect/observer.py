"""Builds the evidence of one node, for `run` and `attach` alike: its processes, its GPUs and its driver's events."""

from collections.abc import Callable, Collection, Sequence

from ..model.events import AnyEvent
from ..model.evidence import FORMAT, Evidence, Snapshot
from ..model.gpus import GpuReading
from .activity.history import UsageHistory
from .collectives import nccl_ras
from .gpu.gpu_use import GpuUse
from .gpu.nvml import GpuWatcher
from .look import JobReader

GPU_ANSWER_S = 2.0


class NodeObserver:
    """Reads one job's processes together with the GPUs that they use."""

    def __init__(self, reader: JobReader, gpus: GpuWatcher, pids: Callable[[], list[int]], since: float) -> None:
        """Set up the observer. `pids` lists the job's processes, and GPU errors from before `since` are ignored."""
        self.gpu_use, self.history = GpuUse(reader.probes), UsageHistory(reader.node)
        self._reader, self._gpus, self._pids, self._since = reader, gpus, pids, since
        self._events: list[AnyEvent] = []

    def read_gpus(self, insist: bool) -> GpuReading:
        """Sample the GPUs. With `insist`, also find out anew which processes use which."""
        reading = self._gpus.sample(GPU_ANSWER_S)
        for gpu in reading.gpus:
            gpu.healthy_power_w = self.history.healthy_power_w(gpu.uuid)
        self.gpu_use.update(reading.gpus, self._pids, insist)
        return reading

    def look(self, pids: Collection[int], *, thorough: bool) -> Snapshot:
        """Take one snapshot of these processes and of the node's GPUs."""
        reading = self.read_gpus(insist=thorough)
        spinning = [pid for pid in pids if self.gpu_use.loads([pid]) - {"working"}]
        snapshot = self._reader.look(pids, thorough=thorough, spinning=spinning)
        snapshot.gpus, snapshot.gaps = reading.gpus, snapshot.gaps + reading.gaps
        self.gpu_use.add_to(snapshot)
        self._events = [xid for xid in reading.events if xid.time >= self._since]
        return snapshot

    def evidence(self, snapshots: Sequence[Snapshot], *, ask_nccl: bool) -> Evidence:
        """Bundle snapshots with source lines and GPU errors for diagnosis, and with NCCL's RAS report if `ask_nccl`."""
        on_gpus = [process.pid for process in snapshots[-1].processes if process.gpus and not process.exit]
        events = (*self._events, *(nccl_ras.outliers(on_gpus, self._reader.node) if ask_nccl else ()))
        return Evidence(FORMAT, "run", tuple(snapshots), events, self._reader.sources(snapshots), self.history.series())
