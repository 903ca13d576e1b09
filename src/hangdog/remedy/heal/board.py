"""What each worker writes down for its parent, in files of the probe's folder that outlive it.

The *board* says whether the worker is in a fetch and which files it is writing, and carries the parent's request to
pause. The worker maps it, so that a fetch costs no system call. The *witness* is one fetch that can be made again.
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
_BOARD, _WITNESS, _PARTIAL = ".board", ".witness", ".witness-partial"


class Witness(NamedTuple):
    indices: Any
    random_states: list[Any]  # before the fetch
    digest: int | None  # of the batch; None where it has none
    seconds: float


class Board:
    """The worker's side."""

    def __init__(self) -> None:
        self.pid, self._parent = os.getpid(), os.getppid()
        remove(self.pid)
        with open(_path(self.pid, _BOARD), "x+b", buffering=0) as file:
            file.write(bytes(_BYTES))  # touching an unbacked page on a full disk is a bus error
            self._bytes = mmap.mmap(file.fileno(), _BYTES)
        self._bytes[_STATE] = IDLE

    def begin_fetch(self) -> None:
        """Return once the parent allows it. Each side writes before it reads, so one of them sees the other."""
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

    def note_witness(self, witness: Witness) -> None:
        Path(_path(self.pid, _PARTIAL)).write_bytes(pickle.dumps(witness))
        os.replace(_path(self.pid, _PARTIAL), _path(self.pid, _WITNESS))


def state(pid: int) -> int:
    return (_read(pid, _BOARD) or [STARTING])[_STATE]


def set_paused(pid: int, paused: bool) -> None:
    """A paused worker finishes the fetch that it is in, and begins no other."""
    with contextlib.suppress(FileNotFoundError), open(_path(pid, _BOARD), "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([paused]), _PAUSE)


def writing(pid: int) -> list[str]:
    """The files that its present fetch has opened for writing, and was not seen to close."""
    paths = _read(pid, _BOARD)[_PATHS:].partition(b"\0\0")[0]
    return [os.fsdecode(path) for path in paths.split(b"\0") if path]


def witness(pid: int) -> Witness | None:
    """None where the worker was not seen to keep any state."""
    data = _read(pid, _WITNESS)
    return pickle.loads(data) if data else None  # our own worker's, in a private folder, like its batches


def remove(pid: int) -> None:
    for suffix in (_BOARD, _WITNESS, _PARTIAL):
        descriptors.remove(_path(pid, suffix))


def _path(pid: int, suffix: str) -> str:
    return f"{FOLDER}/{pid}{suffix}"


def _read(pid: int, suffix: str) -> bytes:
    try:
        descriptors.check_owner(_path(pid, suffix))
        return Path(_path(pid, suffix)).read_bytes()
    except (FileNotFoundError, PermissionError):
        return b""
