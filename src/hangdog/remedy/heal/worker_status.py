"""Lets each DataLoader worker leave facts for its parent, in files of the probe's folder that outlive the worker.

The status file says whether the worker is in a fetch and which files it is writing, and carries the parent's request to
pause. The worker maps it, so that a fetch costs no system call. A second file records one fetch that can be repeated.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import time
from pathlib import Path
from typing import Any, NamedTuple

from ...probe import descriptors, lifecycle

FOLDER = lifecycle._folder

STARTING, IDLE, FETCHING = range(3)
_STATE, _PAUSE, _PATHS = range(3)  # offsets
_BYTES = 4096
_STATUS, _FETCH, _PARTIAL = ".status", ".fetch", ".fetch-partial"


class RecordedFetch(NamedTuple):
    """Holds a worker's fetch of one batch, with all that is needed to repeat it and compare the result."""

    indices: Any
    random_states: list[Any]  # before the fetch
    digest: int | None  # of the batch; None where it has none
    seconds: float


class WorkerStatus:
    """Writes the file in which a DataLoader worker tells its parent whether it is fetching, and what it writes."""

    def __init__(self) -> None:
        self.pid, self._parent = os.getpid(), os.getppid()
        remove(self.pid)
        with open(_path(self.pid, _STATUS), "x+b", buffering=0) as file:
            file.write(bytes(_BYTES))  # touching an unbacked page on a full disk is a bus error
            self._bytes = mmap.mmap(file.fileno(), _BYTES)
        self._bytes[_STATE] = IDLE

    def begin_fetch(self) -> None:
        """Mark the worker as fetching, once it is not paused. It writes before it reads, so the parent cannot miss
        it."""
        self._bytes[_STATE] = FETCHING
        while self._bytes[_PAUSE] and os.getppid() == self._parent:
            self._bytes[_STATE] = IDLE
            time.sleep(0.02)
            self._bytes[_STATE] = FETCHING

    def end_fetch(self) -> None:
        self._bytes[_STATE] = IDLE

    def note_writing(self, paths: list[str]) -> None:
        data = b"\0".join(map(os.fsencode, reversed(paths)))[: _BYTES - _PATHS - 2] + b"\0\0"
        self._bytes[_PATHS : _PATHS + len(data)] = data

    def record_fetch(self, recorded_fetch: RecordedFetch) -> None:
        Path(_path(self.pid, _PARTIAL)).write_bytes(pickle.dumps(recorded_fetch))
        os.replace(_path(self.pid, _PARTIAL), _path(self.pid, _FETCH))


def state(pid: int) -> int:
    return (_read(pid, _STATUS) or [STARTING])[_STATE]


def set_paused(pid: int, paused: bool) -> None:
    """Pause or continue a worker. A paused one finishes the fetch that it is in, and begins no other."""
    with contextlib.suppress(FileNotFoundError), open(_path(pid, _STATUS), "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([paused]), _PAUSE)


def writing(pid: int) -> list[str]:
    """Return the files that a worker's present fetch has opened for writing, and was not seen to close."""
    paths = _read(pid, _STATUS)[_PATHS:].partition(b"\0\0")[0]
    return [os.fsdecode(path) for path in paths.split(b"\0") if path]


def recorded_fetch(pid: int) -> RecordedFetch | None:
    """Return the batch fetch that a DataLoader worker saved for rechecking; None if its dataset showed no state."""
    data = _read(pid, _FETCH)
    return pickle.loads(data) if data else None  # our own worker's, in a private folder, like its batches


def remove(pid: int) -> None:
    for suffix in (_STATUS, _FETCH, _PARTIAL):
        descriptors.remove(_path(pid, suffix))


def _path(pid: int, suffix: str) -> str:
    return f"{FOLDER}/{pid}{suffix}"


def _read(pid: int, suffix: str) -> bytes:
    try:
        descriptors.check_owner(_path(pid, suffix))
        return Path(_path(pid, suffix)).read_bytes()
    except (FileNotFoundError, PermissionError):
        return b""
