"""Works out whether snapshots fit in this node's shared memory, and in the memory that its container has left."""

from __future__ import annotations

import errno
import os
import re
import shutil
from pathlib import Path

from ..store import journal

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


def check_room(folder: Path, size: int) -> None:
    """Raise OSError unless every rank on this node can put `size` bytes in this folder of shared memory."""
    needed = size * ranks_on_node(folder)
    disk = shutil.disk_usage(folder)
    for what, free in {f"free in {folder.parent}": disk.free, "of memory to spare": _free_memory()}.items():
        if needed > free * (1 - SPARE):
            why = f"they need {needed >> 20} MB on this node, and there are {free >> 20} MB {what}"
            raise OSError(errno.ENOSPC, why)


def ranks_on_node(folder: Path) -> int:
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
