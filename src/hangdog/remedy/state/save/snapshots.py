"""Keeps two generations of this rank's state in shared memory, where they outlive it, for `--snapshot-every`.

Each is written over the files of the one before last, whose pages are there already. Its report is removed first and
written last, so a kill in between leaves the other generation.
"""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from ....probe import lifecycle
from ...notices import say
from ..errors import NotFinite
from ..store import journal, shards, states
from .rank_state import RankState

GENERATIONS = 2
SPARE = 0.1  # of the shared memory and of the memory, for the job's own needs
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
# By the controllers of a cgroup: where it is mounted, the file of its limit, and the uses that cannot be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class Snapshots:
    """Writes this rank's state to shared memory every so many steps, as `--snapshot-every` asks."""

    def __init__(self) -> None:
        every = os.environ.get(states.EVERY_VARIABLE, "")
        self.every = int(every) if every.strip().isdecimal() else 0
        self._taken = 0
        self._folder = Path(lifecycle._file(states.SNAPSHOTS))
        shutil.rmtree(self._folder, ignore_errors=True)  # An earlier training of this process may have left some.

    def is_due(self, step: int) -> bool:
        return bool(self.every) and step % self.every == 0

    def take(self, state: RankState) -> None:
        """Write this rank's state to shared memory. If that fails, tell the user and do not try again."""
        try:
            self._write(state, self._folder / str(self._taken % GENERATIONS))
        except NotFinite as reason:  # The other generation stays, and is the last that was finite.
            say(f"--snapshot-every keeps its last snapshot, and takes no new one: {reason}")
        except OSError as error:
            self.every = 0
            shutil.rmtree(self._folder, ignore_errors=True)
            say(f"--snapshot-every takes no snapshots: {error.strerror or error}")

    def _write(self, state: RankState, folder: Path) -> None:
        if not self._taken:
            check_room(self._folder.parent, GENERATIONS * state.size)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / states.report_name(state.report["rank"])).unlink(missing_ok=True)
        older = sorted(folder.glob("*.shard"))
        for group, name in sorted(state.files.items(), key=lambda pair: pair[1]):
            if older:
                older.pop(0).rename(folder / name)
            shards.write(folder / name, state.items(group), durable=False)
        state.publish(folder, {group: [name] for group, name in state.files.items()}, durable=False)
        self._taken += 1


def check_room(folder: Path, size: int) -> None:
    """Raise OSError unless every rank on this node can put `size` bytes in this folder of shared memory."""
    needed = size * _ranks_on_node(folder)
    disk = shutil.disk_usage(folder)
    for what, free in {f"free in {folder.parent}": disk.free, "of memory to spare": _free_memory()}.items():
        if needed > free * (1 - SPARE):
            raise OSError(f"they need {needed >> 20} MB on this node, and there are {free >> 20} MB {what}")


def _ranks_on_node(folder: Path) -> int:
    """Return the most that any sign gives: the journals of our supervisor's living ranks, or a launcher's count."""
    journals = [each for each in folder.glob(f"*{journal.SUFFIX}") if Path("/proc", each.stem).exists()]
    # Slurm lists its counts for all nodes, as in `8(x3),4`.
    counts = [count for name in _LOCAL_SIZES for count in re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))]
    return max(1, len(journals), *map(int, counts))


def _free_memory(root: Path = Path("/")) -> int:
    """Return the free bytes of memory, within any container's limit, since shared memory counts against both."""
    free = 1024 * _figures(root / "proc/meminfo")["MemAvailable:"]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for mount, limit, counted in (_CGROUPS[each] for each in controllers.split(",") if each in _CGROUPS):
            own = Path(path.lstrip("/"))
            for group in (root / mount / each for each in (own, *own.parents)):
                if (group / limit).exists() and (text := (group / limit).read_text().strip()).isdecimal():
                    used = _figures(group / "memory.stat")
                    free = min(free, int(text) - sum(used.get(each, 0) for each in counted))
    return free


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
