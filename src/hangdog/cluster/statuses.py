"""Groups the statuses of a run's nodes by launch, and finds the supervisors that have stopped writing theirs."""

import functools
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..model.status import Status
from .identity import NodeIdentity
from .stacks import file_stem

MISSED_WRITES = 2.5


@dataclass(frozen=True)
class LaunchStatus:
    """The status of each node in one launch of a job, and the names of the nodes that no longer report."""

    statuses: list[Status]
    silent: set[str]
    spares: list[str]  # that stand by now

    @property
    def alive(self) -> list[str]:
        return [each.node for each in self.statuses if not each.is_final and each.node not in self.silent]


def status_file(run_folder: Path, identity: NodeIdentity) -> Path:
    return run_folder / "status" / f"{file_stem(identity.node, identity.launch)}.json"


@functools.cache
def this_machine() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def group_by_launch(statuses: Iterable[tuple[float, Status]]) -> list[LaunchStatus]:
    """Group nodes' (age in seconds, status) pairs by job launch, and return the running launches, or else the last."""
    machine = this_machine()
    by_launch: dict[str, list[tuple[float, Status]]] = defaultdict(list)
    for age_s, status in statuses:
        by_launch[status.launch].append((age_s, status))
    launches = []
    for aged in sorted(by_launch.values(), key=lambda aged: min(age_s for age_s, _ in aged)):
        aged.sort(key=lambda pair: pair[0])
        silent = {status.node for age_s, status in aged if _is_silent(status, age_s, machine)}
        spares = sorted(each.node for _, each in aged if each.is_spare and not (each.is_final or each.node in silent))
        # Any more are of nodes that have been replaced.
        placed = ([each for _, each in aged if not each.is_spare] or [aged[0][1]])[: aged[0][1].nodes]
        placed.sort(key=lambda status: status.node)
        launches.append(LaunchStatus(placed, silent & {each.node for each in placed}, spares))
    return [launch for launch in launches if launch.alive] or launches[:1]


def file_system_time(folder: Path) -> float:
    """Return the time now by the clock that stamps the folder's files, which on NFS is the server's."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()


def _is_silent(status: Status, age_s: float, machine: str) -> bool:
    if status.is_final:
        return False
    gone = bool(machine) and status.machine == machine and not os.path.exists(f"/proc/{status.pid}/ns/mnt")
    return gone or age_s > MISSED_WRITES * status.interval_s
