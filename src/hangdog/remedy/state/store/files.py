"""Reads and writes the files of a saved state on a file system that may be remote, slow, and shared by many writers."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

RETRY_AFTER_S = (0.1, 1.0, 4.0)
BEAT_S = 2.0
LONGEST_CALL_S = 600.0  # to the file system, such as an fsync

_start_thread, _allocate_lock = _thread.start_new_thread, _thread.allocate_lock  # gevent replaces them later.


def retried(read: Callable[[], T]) -> T:
    """Return the result of `read`, trying again for a few seconds if it fails, as NFS and Lustre can and recover."""
    for pause_s in RETRY_AFTER_S:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            raise
        except OSError:
            time.sleep(pause_s)
    return read()


def names(folder: Path) -> list[str]:
    """Return the names in a folder, if it exists.

    An NFS client remembers for a minute that a name was absent, unless its folder is listed. So a folder that seems to
    be absent is looked for in a listing of its parent.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        with contextlib.suppress(FileNotFoundError):
            return sorted(retried(lambda: os.listdir(folder)))
        if folder != folder.parent and folder.name in names(folder.parent):
            return sorted(retried(lambda: os.listdir(folder)))
    return []


def read(path: Path, reader: Callable[[Path], T]) -> T:
    """Return `reader(path)`. A failure is tried again, and a file is absent only if its folder does not list it."""
    try:
        return retried(lambda: reader(path))
    except FileNotFoundError:
        if path.name not in names(path.parent):
            raise
    return retried(lambda: reader(path))


def claim(path: Path) -> bool:
    """Create an empty file, or return False if it exists. Of all who try at once, one succeeds. It needs no link."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


class WriterHeartbeat:
    """Shows all nodes that a file is still being written, by renaming an empty file beside it every few seconds.

    A file's size cannot show that: it stands still during an fsync, and other nodes see a cached one.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._stopped = path, _allocate_lock()
        self._until = time.monotonic() + LONGEST_CALL_S

    def __enter__(self) -> WriterHeartbeat:
        self._stopped.acquire()
        _start_thread(self._beat, ())
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.release()

    def follow(self, chunks: Iterable[Any]) -> Iterator[Any]:
        """Yield the chunks to be written. The beats stop while one does not come, as from a GPU that is stuck."""
        self._until = time.monotonic() + BEAT_S
        for chunk in chunks:
            self._until = time.monotonic() + LONGEST_CALL_S
            yield chunk
            self._until = time.monotonic() + BEAT_S
        self._until = time.monotonic() + LONGEST_CALL_S

    def _beat(self) -> None:
        token = os.urandom(4).hex()
        paths = (self._path.with_name(f"{self._path.name}.beat-{token}-{count}") for count in itertools.count())
        last = next(paths)
        while not self._stopped.acquire(timeout=BEAT_S):
            if time.monotonic() < self._until:
                with contextlib.suppress(OSError):
                    claim(last)
                    last = last.rename(next(paths))
        with contextlib.suppress(OSError):
            last.unlink()
