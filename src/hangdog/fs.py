"""Writes files so that no reader on any node sees half of one.

It relies only on what NFS and Lustre both promise: a rename is atomic, a link is exclusive, and an open is fresh.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DEADLINE_S = 10.0  # for one call to a shared file system


@contextlib.contextmanager
def _draft(folder: Path, data: bytes) -> Iterator[str]:
    """Yield the name of a private, hidden file that holds the data. That name is gone afterwards."""
    fd, name = tempfile.mkstemp(dir=folder, prefix=".")
    try:
        with open(fd, "wb") as file:
            file.write(data)
        yield name
    finally:
        Path(name).unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write or replace a file in one step."""
    with _draft(path.parent, data) as draft:
        if mode != 0o600:
            os.chmod(draft, mode)
        os.replace(draft, path)


def create(path: Path, data: bytes) -> bool:
    """Write a new file in one step, or return False if it exists. Of all nodes that try at once, one succeeds."""
    with _draft(path.parent, data) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            return os.stat(draft).st_nlink == 2  # NFS says this of our own link too, if its reply was lost
    return True


@contextlib.contextmanager
def scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """Yield a private, hidden file to write to, which is gone afterwards."""
    with _draft(folder, b"") as draft, open(draft, "wb") as file:
        yield file


def why_no_renames(folder: Path) -> str | None:
    """Return why a file cannot be renamed in a folder, as on some mounts of object stores, or None if it can."""
    with _draft(folder, b"") as draft:
        try:
            os.replace(draft, f"{draft}.renamed")
        except OSError as error:
            return error.strerror if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM) else None
        os.unlink(f"{draft}.renamed")
    return None


def why_no_hard_links(folder: Path) -> str | None:
    """Return why `create` cannot work in a folder, as on the mount of an object store, or None if it can.

    Raises OSError if the folder cannot be written at all.
    """
    with _draft(folder, b"") as draft:
        try:
            os.link(draft, f"{draft}.link")
        except OSError as error:
            return error.strerror or type(error).__name__
        os.unlink(f"{draft}.link")
    return None


def listing(folder: Path) -> list[str]:
    """Return the names in a folder, bar hidden ones. Unlike a look-up, this makes an NFS client check its cache."""
    return [name for name in os.listdir(folder) if not name.startswith(".")]
