"""The few things that NFS and Lustre both promise: a rename is atomic, a link is exclusive, an open is fresh."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

DEADLINE_S = 10.0


@contextlib.contextmanager
def _draft(folder: Path, data: bytes, mode: int) -> Iterator[str]:
    fd, name = tempfile.mkstemp(dir=folder, prefix=".")
    try:
        with open(fd, "wb") as file:
            if mode != 0o600:
                os.fchmod(fd, mode)
            file.write(data)
        yield name
    except OSError:
        os.unlink(name)
        raise


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    with _draft(path.parent, data, mode) as draft:
        os.replace(draft, path)


def create(path: Path, data: bytes) -> bool:
    """False if it exists. Of any number of nodes that try at once, exactly one succeeds."""
    with _draft(path.parent, data, 0o600) as draft:
        try:
            os.link(draft, path)
            made = True
        except FileExistsError:
            made = os.stat(draft).st_nlink == 2  # NFS says this of our own link too, if its reply was lost
    os.unlink(draft)
    return made


def listing(folder: Path) -> list[str]:
    """Opening a folder makes an NFS client check its cache, which looking up a name does not."""
    return [name for name in os.listdir(folder) if not name.startswith(".")]
