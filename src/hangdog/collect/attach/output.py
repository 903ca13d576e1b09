"""Exceptions that a running job has printed, where its output goes to files. Without a probe, nothing else has them."""

import contextlib
import os
import stat
from collections.abc import Sequence

from ...libraries import cpython
from ...model.base import UsageError
from ...model.events import Step
from ...model.processes import Error, Process
from ..kernel import procfs
from ..logs import read_excerpt

LAST_BYTES = 1 << 18
MOST_FILES = 16


def add_errors(processes: Sequence[Process]) -> None:
    """Read the exceptions in the output files of processes without a probe, and add each to the one that printed it."""
    unprobed = [process for process in processes if process.probe == "absent" and not process.exit]
    for name, holders in list(_holders_by_file(unprobed).items())[:MOST_FILES]:
        writers = list({process.pid: process for process, _ in holders}.values())
        first, fd = holders[0]
        with contextlib.suppress(OSError, UsageError):
            for rank, error in _recent_errors(name, f"/proc/{first.pid}/fd/{fd}"):
                if error.kind == "uncaught" and fd > 2:  # Python prints those on standard error
                    error.kind = "logged"
                if (owner := _owner(writers, rank, error)) and error not in owner.errors:
                    owner.errors += (error,)


def _holders_by_file(processes: Sequence[Process]) -> dict[str, list[tuple[Process, int]]]:
    """Map each stdout, stderr or log file to the (process, file descriptor) pairs that have it open."""
    holders: dict[str, list[tuple[Process, int]]] = {}
    for process in processes:
        for fd, target in procfs.links(f"/proc/{process.pid}"):
            if target.startswith("/") and (fd in (1, 2) or target.endswith((".log", ".err", ".out"))):
                holders.setdefault(target, []).append((process, fd))
    return holders


def _recent_errors(name: str, link: str) -> list[tuple[int | None, Error]]:
    """Return (rank, exception) for each at the end of the log at `link`, except those that training continued after."""
    if not stat.S_ISREG(os.stat(link).st_mode):  # reading a pipe or a terminal would take what is in it
        return []
    with open(link, "rb") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - LAST_BYTES))
        evidence = read_excerpt(name, file.read(LAST_BYTES))
    steps = [event.time for event in evidence.events if isinstance(event, Step)]
    since = steps[-2] if len(steps) > 1 else 0
    found = [(process.rank, error) for process in evidence.snapshots[-1].processes for error in process.errors]
    # A thread can be dead for as many steps as its queue had items.
    found = [(rank, error) for rank, error in found if error.time >= since or error.kind in ("thread", "feeder")]
    for _, error in found:
        error.time = os.stat(link).st_mtime
        if start:
            error.quotes = ()  # their numbers would count from the middle of the file
    return found


def _owner(writers: list[Process], rank: int | None, error: Error) -> Process | None:
    """Return the one process among a log's `writers` that could have printed the error, or None if it is unclear."""
    if rank is not None and any(process.rank is not None for process in writers):
        writers = [process for process in writers if process.rank == rank]
    if error.kind == "uncaught":  # whoever raised it has left its program
        writers = [process for process in writers if _is_leaving(process)]
    elif error.kind == "feeder":
        return next((process for process in writers if process.multiprocessing), next(iter(writers), None))
    elif len(writers) > 1:
        writers = _trainers(writers)
    return writers[0] if len(writers) == 1 else None


def _trainers(processes: list[Process]) -> list[Process]:
    """Return the processes with a rank or, if none has one, the Python ones that are not multiprocessing workers."""
    ranks = [process for process in processes if process.rank is not None]
    return ranks or [each for each in processes if each.main and each.main.stack and not each.multiprocessing]


def _is_leaving(process: Process) -> bool:
    """Return whether a process's program has ended, and it only waits for its threads or children."""
    stack = process.main.stack if process.main else ()
    return any(code.on(stack) for code in cpython.EXITING)
