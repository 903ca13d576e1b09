"""Keeps a file that a lost worker left half written, such as a cached sample, from being read as if it were whole.

A living worker's open files are in /proc, but a dead one's are gone. So each worker notes the files that it opens for
writing, through an audit hook, and its successors refuse a batch for which they have read one of them unchanged.

Holes: closing a file is no audit event, so it is noticed only at the next call into the system that is one. Files that
native code or another program opens, and folders that are half filled, are not seen.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any

from ...probe import hooks
from .worker_status import FOLDER, WorkerStatus

Version = tuple[int, int, int, int]  # a file's device, inode, size and time of change

_SYSTEM_EVENTS = ("os.", "ctypes.", "subprocess.", "signal.", "mmap.")


def version(path: Any) -> Version | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    regular = stat.S_ISREG(status.st_mode)
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns) if regular else None


def being_written(pid: int) -> str | None:
    """Return a file that this child process is writing, or None. A log, which is appended to, does not count."""
    ours = set(_open_files(os.getpid()).values())
    for fd, path in _open_files(pid).items():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/fdinfo/{fd}") as facts:
            flags = int(facts.read().partition("flags:")[2].split()[0], 8)
            writes = flags & (os.O_WRONLY | os.O_APPEND) == os.O_WRONLY
            if writes and path not in ours and not path.startswith(FOLDER) and version(path):
                return path
    return None


def _open_files(pid: int) -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return found


class WriteWatcher:
    """Tracks the files that a DataLoader worker writes, and whether it reads one that a killed worker half wrote."""

    def __init__(self, worker_status: WorkerStatus, half_written: list[Version]) -> None:
        self._status, self._half_written = worker_status, half_written
        self._writing: list[str] = []
        self._read: list[str] = []  # of the half-written ones
        self._busy = False  # our own calls are audited too

        def audit(event: str, arguments: Any) -> None:
            if (event == "open" or (self._writing and event.startswith(_SYSTEM_EVENTS))) and not self._busy:
                self._busy = True
                try:
                    hooks.quietly(self._note, event, arguments)
                finally:
                    self._busy = False

        sys.addaudithook(audit)

    def end_fetch(self) -> str | None:
        """Return a file that a killed worker left half written and that this batch has read unchanged, or None."""
        read, self._read = self._read, []
        if self._writing:
            self._publish([])
        return next((path for path in read if version(path) in self._half_written), None)

    def _note(self, event: str, arguments: Any) -> None:
        if self._writing:
            still_open = _open_files(os.getpid()).values()
            self._publish([path for path in self._writing if path in still_open])
        if event != "open" or isinstance(arguments[0], int):
            return
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_CREAT):
            self._publish([*self._writing, os.path.realpath(os.fsdecode(path))])
        elif self._half_written and version(path) in self._half_written:
            self._read.append(os.path.realpath(os.fsdecode(path)))

    def _publish(self, writing: list[str]) -> None:
        self._writing = writing
        if self._status.pid == os.getpid():  # and not a process that the dataset has forked
            self._status.note_writing(writing)
