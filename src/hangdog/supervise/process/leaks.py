"""Clears the shared memory that a killed job leaves behind, and nothing else."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from ...collect.kernel import procfs

SHM = Path("/dev/shm")
_NAMED_BY_PID = re.compile(r"(?:torch_|__KMP_REGISTERED_LIB_|sem\.loky-)(\d+)[_-]")
_TEMPORARY = re.compile(r"torch_|psm_|sem\.mp-|nccl-|cuda\.shm\.")  # never data that the job staged there on purpose


def in_use_by(pids: Iterable[int]) -> set[str]:
    """Return the names in /dev/shm that these processes have mapped or open."""
    text = "\n".join(f"{procfs.read(f'/proc/{pid}/maps')}\n" + "\n".join(procfs.channels(pid)) for pid in pids)
    return set(re.findall(r"/dev/shm/([^/\n]+)$", text, re.M))


def clear(used: set[str], was_ours: Callable[[int], bool], since: float) -> None:
    """Delete what a job that has ended left in /dev/shm. `used` holds the names that it had in use before that."""
    leaked = set()
    for path in SHM.glob("*"):
        with contextlib.suppress(OSError):
            status, maker = path.lstat(), _NAMED_BY_PID.match(path.name)
            ours = (maker and was_ours(int(maker[1]))) or (path.name in used and _TEMPORARY.match(path.name))
            if ours and status.st_uid == os.getuid() and status.st_ctime >= since - 1:
                leaked.add(path.name)
    for name in leaked - (in_use_by(psutil.pids()) if leaked else set()):
        with contextlib.suppress(OSError):
            (SHM / name).unlink()
