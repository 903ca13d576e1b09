"""`--snapshot-every`: two generations of this rank's share in shared memory, where they outlive it.

Each is written over the files of the one before last, whose pages are there already. Its report goes first and comes
back last, so a kill in between leaves the other generation.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ....probe import lifecycle
from ... import say
from ..store import shards, states
from . import writer

if TYPE_CHECKING:
    from ..tracked import Session

GENERATIONS = 2
SPARE = 0.1  # of the shared memory and of the memory, for the job's own needs


class Snapshots:
    def __init__(self, session: Session) -> None:
        every = os.environ.get(states.EVERY_VARIABLE, "")
        self.every = int(every) if every.strip().isdecimal() else 0
        self._session, self._taken = session, 0
        self._folder = Path(lifecycle._file(states.SNAPSHOTS))
        shutil.rmtree(self._folder, ignore_errors=True)  # of an earlier training

    def take_if_due(self) -> None:
        if self.every and not self._session.step % self.every:
            try:
                self._take()
            except OSError as error:
                self.every = 0
                shutil.rmtree(self._folder, ignore_errors=True)
                say(f"--snapshot-every takes no snapshots: {error.strerror or error}")

    def _take(self) -> None:
        session, folder = self._session, self._folder / str(self._taken % GENERATIONS)
        share = writer.Share(session, session.update, 0)
        if not self._taken:
            check_room(self._folder.parent, GENERATIONS * share.size)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / states.report_name(session.training.rank)).unlink(missing_ok=True)
        older = sorted(folder.glob("*.shard"))
        for part, name in sorted(share.files.items(), key=lambda pair: pair[1]):
            if older:
                older.pop(0).rename(folder / name)
            shards.write(folder / name, share.items(part), durable=False)
        share.publish(folder, list(session.marks.kept.values()), session.doubts(), moved=False, durable=False)
        self._taken += 1


def check_room(folder: Path, size: int) -> None:
    """Raises OSError unless every rank on this node can have so many bytes there."""
    needed = size * int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    disk = shutil.disk_usage(folder)
    for what, free in {f"free in {folder.parent}": disk.free, "of memory to spare": _free_memory()}.items():
        if needed > free * (1 - SPARE):
            raise OSError(f"they need {needed >> 20} MB on this node, and there are {free >> 20} MB {what}")


def _free_memory() -> int:
    """By the kernel and by a container's limit, since shared memory counts against both."""
    free = 1024 * _figures(Path("/proc/meminfo"))["MemAvailable:"]
    own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    for group in (Path("/sys/fs/cgroup", each) for each in (own, *own.parents)):
        if (limit := group / "memory.max").exists() and (text := limit.read_text().strip()).isdecimal():
            used = _figures(group / "memory.stat")
            free = min(free, int(text) - used["anon"] - used["shmem"])
    return free


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
