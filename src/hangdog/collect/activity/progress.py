"""Reads cheap signs of whether the job is moving, without waking it."""

from collections.abc import Collection

from ...model.evidence import Snapshot
from ...model.threads import Thread
from ...probe import wire
from ..gpu.gpu_use import GpuUse
from ..kernel import procfs
from ..probe_client.probes import Page, Probes

WORKING_BYTES = 1 << 18  # more than log lines and polling would move between two samples
WORKING_CPU_S = 0.05
FEW_PROCESSES = 32
MOST_GLANCES = 3  # between two full polls


class Activity:
    def __init__(self, probes: Probes, gpus: GpuUse) -> None:
        self._probes = probes
        self._gpus = gpus
        self.progress = 0  # polls that found progress in a trainer
        self.life = 0  # and in any process
        self.trainers: list[Page] = []
        self.moved: set[int] = set()  # the pids in which the last poll found progress
        self._counts: dict[int, int] = {}
        self._total = 0
        self._glances = 0
        self._sleepers: dict[int, int | None] = {}
        self._outside: dict[int, Thread] = {}
        self._issued: dict[tuple[int, str], int | None] = {}

    def glance(self) -> bool:
        """Return whether the training processes' step counters advanced. In a large job this can save a full poll."""
        if self._glances >= MOST_GLANCES or len(self._counts) <= FEW_PROCESSES:
            return False
        for page in self.trainers:
            if self._probes.pages.get(page.pid) is page:  # a look may have closed it
                page.refresh()
        if gained := sum(page.progress - self._counts[page.pid] for page in self.trainers):
            self._counts |= {page.pid: page.progress for page in self.trainers}
            self._total, self._sleepers, self._glances = self._total + gained, {}, self._glances + 1
            self.progress, self.life = self.progress + 1, self.life + 1
        return gained > 0

    def poll(self) -> None:
        self._glances = 0
        self._probes.refresh()
        before, self._counts = self._counts, {pid: page.progress for pid, page in self._probes.pages.items()}
        moved = self.moved = {pid for pid, count in self._counts.items() if count > before.get(pid, 0)}
        total_before, self._total = self._total, self._probes.past_progress + sum(self._counts.values())
        pages = self._probes.pages.values()
        stepping = [page for page in pages if "rank" in page.notes or page.counters[wire.STEPS]]
        self.trainers = stepping or [page for page in pages if self._counts[page.pid]]
        if moved or self._total > total_before:  # a process may count a step and end between two calls
            self.life += 1
        if moved:
            self._sleepers = {}
        if any(page.pid in moved for page in self.trainers):
            self.progress += 1

    def patience_s(self) -> float:
        return max((page.notes.get("patience_s") or 0.0 for page in self._probes.pages.values()), default=0.0)

    def someone_sleeps(self, top: int) -> bool:
        """Return whether a training thread stayed blocked since the last call, or its GPU spins, as in any hang."""
        pages = self.trainers or [page for page in self._probes.pages.values() if "fork" not in page.notes]
        pids = [page.pid for page in pages] or [top]
        training = [(page.pid, tid) for page in pages for tid in page.notes.get("trainers", ()) if tid != page.pid]
        before = self._sleepers
        self._sleepers = _sleepers([*((pid, pid) for pid in pids), *training])
        slept = any(pid in before and before[pid] == switches for pid, switches in self._sleepers.items())
        restless = any(page.notes.get("restless") for page in pages)
        return slept or restless or "spinning" in self._gpus.loads(pids)

    def works_unseen(self, pids: Collection[int]) -> bool:
        """Return whether these processes show GPU, CPU or I/O activity, for use when no steps are being counted."""
        before, self._outside = self._outside, {pid: main for pid in pids if (main := procfs.read_thread(pid, pid))}
        loads = self._gpus.loads(pids)
        if "working" in loads:
            return True
        for pid, now in self._outside.items():
            then = before.get(pid, Thread(pid, io_bytes=0))
            moved = (now.io_bytes or 0) - (then.io_bytes or 0)
            unprobed = not ((page := self._probes.pages.get(pid)) and page.is_attended)
            # Waiting for a GPU takes a whole core.
            computes = now.cpu_s - then.cpu_s > WORKING_CPU_S and "spinning" not in self._gpus.loads([pid])
            if moved > WORKING_BYTES or (unprobed and computes):
                return True
            # Beside a Python that we can see, a trickle through another program is only its log, as in `| tee`.
            if unprobed and moved and (not self._probes.pages or now.name.startswith("python")):
                return True
        return False

    def last_collective_s(self, snapshot: Snapshot) -> float | None:
        """Return the seconds since a training thread issued a collective that finished. Heartbeats do not count."""
        ages = []
        before, self._issued = self._issued, {}
        for process in snapshot.processes:
            tids = (process.pid, *(process.progress.trainers if process.progress else ()))
            idents = {None, *(thread.ident for thread in process.threads if thread.tid in tids)}
            for group in process.memberships:
                ages += [
                    each.age_s
                    for each in group.finished
                    if each.thread in idents and each.age_s is not None and not each.timed_out
                ]
                if not group.recorded:
                    key = (process.pid, group.group)
                    self._issued[key] = group.issued
                    ages += [0.0] if before.get(key, group.issued) != group.issued else []
        return min(ages, default=None)


def _sleepers(threads: list[tuple[int, int]]) -> dict[int, int | None]:
    """Return context-switch counts by tid for those (pid, tid) threads that are blocked, other than in a sleep."""
    found = filter(None, (procfs.read_thread(pid, tid) for pid, tid in threads))
    asleep = (each for each in found if each.state == "S" and not (each.syscall and each.syscall.kind == "sleep"))
    return {each.tid: each.switches for each in asleep}
