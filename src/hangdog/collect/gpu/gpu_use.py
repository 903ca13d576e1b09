"""Works out which of the job's processes use which GPU, and adds the facts that matter only for those.

NVML's pids may be the host's, and its indices are not CUDA's. So a probe's word comes first, by UUID. Without one,
NVML's pids count where they are the job's. Failing that, a process that has loaded the driver gets the GPUs that
have been taken, since the job began, by someone we cannot see.
"""

import contextlib
import uuid
from collections.abc import Callable, Collection, Sequence

import msgspec

from ...deadline import each_within, within
from ...model.evidence import Snapshot
from ...model.gpus import CONTEXT_BYTES, Gpu, Load, load_of
from ...model.threads import NativeCall
from ..kernel import machine, procfs
from ..probe_client.probes import Probes

ANSWER_S = 1.0
MOST_REMEMBERED = 1024


class GpuUse:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._used: dict[int, tuple[str, ...]] = {}  # kept after a process has gone, for the report on its crash
        self._told: set[int] = set()
        self._first: dict[str, Gpu] = {}
        self._latest: dict[str, Gpu] = {}
        self._tenants: object = None
        self._settings: dict[str, tuple[bool, tuple[str, ...]]] = {}

    def loads(self, pids: Collection[int]) -> set[Load | None]:
        used = {each for pid in pids for each in self._used.get(pid, ())}
        return {load_of(self._latest[each]) for each in used if each in self._latest}

    def in_use(self) -> dict[str, int]:
        """Map each GPU's UUID to the pid of one process that uses it, preferring a process that uses no other."""
        fewest_last = sorted(self._used.items(), key=lambda pair: -len(pair[1]))
        return {each: pid for pid, used in fewest_last for each in used}

    def update(self, gpus: Sequence[Gpu], pids: Callable[[], Collection[int]], insist: bool) -> None:
        """Recompute which process uses which GPU. Unless `insist` is set, do so only if a GPU's processes changed."""
        self._latest = {gpu.uuid: gpu for gpu in gpus}
        self._first = {gpu.uuid: gpu for gpu in gpus if not gpu.silent} | self._first
        taken = tuple(gpu.uuid for gpu in gpus if self._is_taken(gpu))
        before, self._tenants = self._tenants, (taken, [set(gpu.pids) for gpu in gpus])
        if not gpus or (before == self._tenants and not insist):
            return
        living = pids()
        self._ask_probes(living)
        if listed := {pid for gpu in gpus for pid in gpu.pids}.intersection(living):
            self._take_from_nvml(gpus, listed - self._told)
        else:
            self._guess_users(taken, [pid for pid in living if pid not in self._told])

    def _ask_probes(self, living: Collection[int]) -> None:
        self._told &= set(living)
        for pid, answer in self._probes.ask({pid: {"ask": "gpus"} for pid in self._askable(living)}, ANSWER_S).items():
            if answer and answer.get("gpus") is not None:
                self._told.add(pid)
                self._remember(pid, tuple(f"GPU-{uuid.UUID(bytes=raw)}" for raw in answer["gpus"]))

    def _take_from_nvml(self, gpus: Sequence[Gpu], listed: set[int]) -> None:
        for pid in _with_driver(listed) or listed:  # a process's map is not always ours to read
            self._remember(pid, tuple(gpu.uuid for gpu in gpus if pid in gpu.pids))

    def _guess_users(self, taken: tuple[str, ...], unasked: list[int]) -> None:
        """Assign the GPUs in use that no process has claimed to the processes that have loaded the CUDA driver."""
        claimed = {each for pid in self._told for each in self._used.get(pid, ())}
        unclaimed = tuple(each for each in taken if each not in claimed)
        loaded = _with_driver(unasked) if unclaimed else set()
        for pid in loaded:
            stat = procfs.read_stat(f"/proc/{pid}")
            if stat and stat.parent not in loaded | self._used.keys():  # a forked worker only has its parent's copy
                self._remember(pid, unclaimed)

    def _remember(self, pid: int, used: tuple[str, ...]) -> None:
        if used:  # a fault takes a context away, and its GPU is then of most interest
            self._used[pid] = used
        if len(self._used) > MOST_REMEMBERED:
            del self._used[next(iter(self._used))]

    def _is_taken(self, gpu: Gpu) -> bool:
        first = self._first.get(gpu.uuid, gpu)
        if gpu.pids:
            return any(not procfs.exists(pid) for pid in set(gpu.pids) - set(first.pids))
        return (gpu.memory_used or 0) - (first.memory_used or 0) >= CONTEXT_BYTES

    def _askable(self, pids: Collection[int]) -> list[int]:
        """Return the pids that can safely be asked which GPUs they use. Forked workers cannot: a fork breaks CUDA."""
        pages = (page for pid in pids if (page := self._probes.pages.get(pid)))
        return [page.pid for page in pages if "fork" not in page.notes or "rank" in page.notes or page.progress]

    def add_to(self, snapshot: Snapshot) -> None:
        for process in snapshot.processes:
            process.gpus = self._used.get(process.pid, ())
        mains = {p.pid: p.main for p in snapshot.processes if p.gpus and p.probe == "answered" and p.main}
        for pid, told in self._probes.ask({pid: {"ask": "native_call"} for pid in mains}, ANSWER_S).items():
            main = mains[pid]
            if told and "failed" not in told and main.stack:
                there = told["at"] == msgspec.structs.astuple(main.stack[0])
                main.native_call = NativeCall(told["name"], told["seconds"]) if there else NativeCall("", 0.0)
        for gpu in snapshot.gpus:
            if gpu.bus_id and gpu.uuid in self.in_use():
                if gpu.uuid not in self._settings:
                    self._settings[gpu.uuid] = (False, ())  # a dead device's PCI files may never answer
                    with contextlib.suppress(TimeoutError):
                        self._settings[gpu.uuid] = within(ANSWER_S, _pci_settings, gpu.bus_id)
                gpu.iommu_translates, gpu.acs_bridges = self._settings[gpu.uuid]


def _with_driver(pids: Collection[int]) -> set[int]:
    return {pid for pid, has in each_within(ANSWER_S, _has_driver, list(pids)).items() if has}


def _has_driver(pid: int) -> bool:
    return "/libcuda.so" in (procfs.read(f"/proc/{pid}/maps") or "")


def _pci_settings(bus_id: str) -> tuple[bool, tuple[str, ...]]:
    if machine.is_virtual():
        return False, ()
    return machine.iommu_mode(bus_id) == "translating", tuple(machine.acs_bridges(bus_id) or ())
