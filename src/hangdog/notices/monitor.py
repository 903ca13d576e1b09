"""Gathers the facts for one node's notices from counters and /proc, without waking the job."""

import contextlib
import os
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import psutil
from msgspec.structs import replace

from ..collect.activity.history import UsageHistory
from ..collect.kernel import cgroup, machine, procfs
from ..collect.probe_client.notes import read_progress
from ..collect.probe_client.probes import Page, Probes
from ..deadline import each_within
from ..model.gpus import Gpu
from ..model.health import Health, Trainer
from ..model.notices import Notice
from ..probe import wire
from . import NODE_RULES
from .too_many_workers import MEMORY_SHORT

STARTS_KEPT = 5
COSTLY_EVERY_S = 60.0
PROC_S = 2.0


class HealthMonitor:
    def __init__(self, probes: Probes, history: UsageHistory) -> None:
        self._probes, self._history = probes, history
        self._health = Health()
        self._given: set[tuple[str, str]] = set()
        self._due = False
        self._loaders: object = None
        self._gpu_users: Mapping[str, int] = {}
        self._starts: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)  # by pid and slot, then by pass
        self._shared_peak = 0
        self._mapped: dict[int, int] = {}
        self._proportional: dict[int, int] = {}
        self._next_costly = 0.0

    def sample(self, trainers: list[Page], gpus: Sequence[Gpu], gpu_users: Mapping[str, int], moved: bool) -> None:
        health = self._health
        used, health.memory_limit = _memory()
        self._history.sample(self._probes.pages.values(), trainers, gpus, used)
        if not moved:
            return
        self._due, self._gpu_users = True, gpu_users
        health.gpu_memory_limits = {gpu.uuid: gpu.memory_total for gpu in gpus if gpu.memory_total}
        health.cores = health.cores or _cores([page.pid for page in trainers])
        if shared := machine.shared_memory():
            health.shared_memory_limit = shared.size
            if shared.used > self._shared_peak + shared.size // 100:
                self._shared_peak = shared.used
                self._mapped = each_within(PROC_S, _shared_memory_mapped, [page.pid for page in trainers])
        if used >= MEMORY_SHORT * health.memory_limit and time.monotonic() >= self._next_costly:
            self._next_costly = time.monotonic() + COSTLY_EVERY_S
            self._proportional = {}
            for pids in self._workers().values():  # of a loader's workers, which are alike, only one is read
                for size in each_within(PROC_S, _proportional_size, pids[:1]).values():
                    self._proportional |= dict.fromkeys(pids, size)

    def notices(self, trainers: list[Page]) -> list[Notice]:
        """Return the new notices on the training processes. Call it at every poll, to catch uneven loaders early."""
        health = self._health
        health.now = time.time()
        health.since = health.since or health.now
        self._observe(trainers)
        before, self._loaders = self._loaders, [_loader_state(page) for page in trainers]
        if not self._due and before == self._loaders:
            return []
        workers = self._workers()
        health.trainers = tuple(self._trainer(page, workers[page.pid]) for page in trainers)
        health.history, self._due = tuple(self._history.current()) if self._due else (), False
        found = (notice for rule in NODE_RULES for notice in rule(health))
        new = {notice.identity: notice for notice in found if notice.identity not in self._given}
        self._given.update(new)
        step = max((page.notes.get("resumed_at", 0) + page.counters[wire.STEPS] for page in trainers), default=0)
        return [replace(notice, step=step) for notice in new.values()]

    def _observe(self, trainers: list[Page]) -> None:
        by_pid = {page.pid: page for page in trainers}
        for key in [key for key in self._starts if key[0] not in by_pid]:
            del self._starts[key]
        for worker in (*self._probes.pages.values(), *self._probes.departed):
            if (ready := worker.notes.get("ready_ns")) and (parent := by_pid.get(worker.notes["parent"])):
                self._note_start(parent, ready)

    def _note_start(self, trainer: Page, ready_ns: int) -> None:
        """Record how long a DataLoader worker took to become ready, counted from the start of the latest epoch."""
        slots = [facts["slot"] for facts in trainer.notes.get("loaders", ()) if facts["workers"]]
        begun, slot = max(((trainer.counters[slot + wire.BEGUN], slot) for slot in slots), default=(ready_ns, 0))
        if begun < ready_ns and (number := trainer.counters[slot + wire.PASSES]) > 1:
            starts = self._starts[trainer.pid, slot]
            starts[number] = max(starts.get(number, 0.0), (ready_ns - begun) / 1e9)
            if len(starts) > STARTS_KEPT:
                del starts[min(starts)]

    def _workers(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for page in self._probes.pages.values():
            if "ready_ns" in page.notes:
                found[page.notes["parent"]].append(page.pid)
        return found

    def _trainer(self, page: Page, workers: list[int]) -> Trainer:
        progress = read_progress(page.notes, page.counters)
        slots = sorted(
            (each["slot"] for each in page.notes.get("loaders", ())), key=lambda s: page.counters[s + wire.BEGUN]
        )
        starts = (self._starts.get((page.pid, slot)) for slot in slots)
        trainer = Trainer(
            pid=page.pid,
            rank=page.notes.get("rank"),
            steps=progress.steps,
            loaders=progress.loaders,
            starts_s=tuple(statistics.median(each.values()) if each else None for each in starts),
            joins="join" in page.notes,
            workers=tuple(workers),
            workers_memory=sum(self._proportional.get(pid, 0) for pid in workers) or None,
            shared_memory=self._mapped.get(page.pid, 0),
            gpus=tuple(uuid for uuid, pid in self._gpu_users.items() if pid == page.pid),
        )
        with contextlib.suppress(OSError):
            trainer.descriptor_limit = resource.prlimit(page.pid, resource.RLIMIT_NOFILE)[0]
        return trainer


def _loader_state(page: Page) -> object:
    """Return a value that changes when a process adds a DataLoader, learns its length, or first trains on it."""
    facts = page.notes.get("loaders")
    return facts and (facts, sum(1 for each in read_progress(page.notes, page.counters).loaders if each.training))


def _memory() -> tuple[int, int]:
    """Return the bytes of memory in use and allowed, in the job's cgroup or else on the machine."""
    whole, group = psutil.virtual_memory(), cgroup.memory(os.getpid())
    if group and group.limit and group.limit < whole.total:
        return group.used, group.limit
    return whole.total - whole.available, whole.total


def _cores(pids: list[int]) -> float | None:
    allowed: set[int] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            allowed |= os.sched_getaffinity(pid)
    return min(len(allowed), cgroup.cpu_quota(os.getpid()) or len(allowed)) or None


def _shared_memory_mapped(pid: int) -> int:
    lines = (line for line in (procfs.read(f"/proc/{pid}/maps") or "").splitlines() if " /dev/shm/" in line)
    spans = (line.partition(" ")[0].partition("-") for line in lines)
    return sum(int(end, 16) - int(start, 16) for start, _, end in spans)


def _proportional_size(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_full_info().pss)
    except psutil.Error:
        return 0
