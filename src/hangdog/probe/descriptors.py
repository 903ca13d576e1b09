"""The probe's descriptors, which the job may close at any time, and then get back for files of its own.

So each is kept at a number that `open` is unlikely to reach, and is known by its inode, which is checked before each
use. What remains is another thread that takes the number between the check and the use.
"""

from __future__ import annotations

import fcntl
import os

HIGHEST = 4096  # the kernel's table grows to the highest number in use, and each fork copies it
ROOM = 8


class Owned:
    """A file descriptor that hangdog opened, with its inode, to tell whether the job has reused the number."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.identity = os.fstat(fd)[1:3]

    def intact(self) -> bool:
        return identity(self.fd) == self.identity

    def close(self) -> None:
        if self.intact():
            os.close(self.fd)


def identity(fd: int) -> tuple[int, ...] | None:
    """Return the inode and device behind a descriptor; None if it is closed."""
    try:
        return os.fstat(fd)[1:3]
    except OSError:
        return None


def set_aside(fd: int) -> Owned:
    """Move `fd` to a high number and return it. If none is free, keep `fd`, or close it and raise if it is 0 to 2."""
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(3, min(os.sysconf("SC_OPEN_MAX"), HIGHEST) - ROOM))
    except OSError:
        if fd > 2:
            return Owned(fd)
        os.close(fd)
        raise
    os.close(fd)
    return Owned(moved)


def check_owner(path: str) -> None:
    """Raise OSError unless this user owns the directory two levels above `path`, which a logout can remove."""
    if os.lstat(os.path.dirname(os.path.dirname(path))).st_uid != os.geteuid():
        raise PermissionError(path)


def remove(path: str) -> None:
    """Delete a file if it exists, as it may when this process made it before an exec."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
