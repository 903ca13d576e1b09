"""Decodes /proc/PID/task/TID/syscall, or the coarser `wchan` where that file is denied."""

import bisect
import ctypes
import os
import platform
from dataclasses import dataclass

from ...model.threads import Syscall, SyscallKind

# name: (x86-64, arm64)
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "pread": (17, 67),
    "readv": (19, 65),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "write": (1, 64),
    "pwrite": (18, 68),
    "writev": (20, 66),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "fsync": (74, 82),
    "open": (2, None),
    "openat": (257, 56),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "connect": (42, 203),
    "accept": (43, 202),
    "accept4": (288, 242),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "fcntl": (72, 25),
    "flock": (73, 32),
    "futex": (202, 98),
    "restart_syscall": (219, 128),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_NAMES = {} if _COLUMN is None else {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items()}

_ON_A_DESCRIPTOR: dict[str, SyscallKind] = {
    **dict.fromkeys(("read", "pread", "readv", "recvfrom", "recvmsg"), "read"),
    **dict.fromkeys(("write", "pwrite", "writev", "sendto", "sendmsg", "fsync"), "write"),
    **dict.fromkeys(("accept", "accept4"), "accept"),
    **dict.fromkeys(("flock", "fcntl"), "lock"),
    "connect": "connect",
}
# A timed call that a debugger or SIGSTOP interrupted goes on under another number, with the same arguments.
_RESTARTED = {"futex": "futex", "sleep": "nanosleep", "poll": "poll"}
_MILLISECONDS_AT = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_TIME_POINTER_AT = {"ppoll": 2, "select": 4, "pselect": 4}

_BY_WCHAN: tuple[tuple[str, SyscallKind], ...] = (
    ("futex", "futex"),
    ("pipe_read", "read"),
    ("tty_read", "read"),
    ("wait_woken", "read"),
    ("unix_stream", "read"),
    ("sk_wait_data", "read"),
    ("pipe_write", "write"),
    ("nanosleep", "sleep"),
    ("timerfd", "sleep"),
    ("do_wait_intr", "sleep"),  # where a read of a timerfd sleeps
    ("poll", "poll"),
    ("select", "poll"),
    ("do_wait", "wait"),
    ("lock_inode_wait", "lock"),
    ("setlk", "lock"),
    ("accept", "accept"),
    ("wait_for_partner", "open"),
)


@dataclass(frozen=True)
class Mapping:
    start: int
    end: int
    shared: bool
    key: str  # device and inode, the same in every process that maps it
    path: str


class MemoryMap:
    """Looks up addresses in the text of /proc/PID/maps. That has thousands of lines, so each is parsed on demand."""

    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()
        self._starts = [int(line[: line.index("-")], 16) for line in self._lines]

    def at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        mapping = _mapping(self._lines[index]) if index >= 0 else None
        return mapping if mapping and address < mapping.end else None

    def semaphores(self) -> frozenset[str]:
        """Return the device and inode of each named semaphore that is mapped."""
        return frozenset(_mapping(line).key for line in self._lines if "/sem." in line)

    def semaphore_at(self, address: int) -> str | None:
        """Return the device and inode of the named semaphore at an address, or None if none is there."""
        mapping = self.at(address)
        return mapping.key if mapping and "/sem." in mapping.path else None


def _mapping(line: str) -> Mapping:
    span, permissions, _, device, inode, *path = line.split(maxsplit=5)
    start, end = (int(edge, 16) for edge in span.split("-"))
    return Mapping(start, end, permissions.endswith("s"), f"{device}:{inode}", "".join(path))


def decode(text: str, memory: MemoryMap, by_wchan: Syscall | None = None) -> Syscall | None:
    """Parse the text of /proc/PID/task/TID/syscall into the thread's current system call, or None if it is in none."""
    fields = text.split()
    if len(fields) != 9:  # running, or blocked outside a system call
        return None
    name = _NAMES.get(int(fields[0]), "")
    if name == "restart_syscall" and by_wchan:
        name = _RESTARTED.get(by_wchan.kind, "")
    *args, _, pc = (int(field, 16) for field in fields[1:])
    if name == "futex":
        target, code = memory.at(args[0]), memory.at(pc)
        return Syscall(
            "futex",
            timed=args[3] != 0,
            address=args[0],
            shared=target.shared if target else None,
            semaphore=memory.semaphore_at(args[0]),
            library=os.path.basename(code.path) if code else None,
        )
    if name in _ON_A_DESCRIPTOR:
        return Syscall(_ON_A_DESCRIPTOR[name], timed=False, fds=(_signed(args[0]),))
    if name in _MILLISECONDS_AT:
        return Syscall("poll", timed=_signed(args[_MILLISECONDS_AT[name]]) >= 0)
    if name in _TIME_POINTER_AT:
        # Before Python 3.11, time.sleep is a select on nothing.
        return Syscall("sleep" if name != "ppoll" and not args[0] else "poll", timed=args[_TIME_POINTER_AT[name]] != 0)
    if name in ("wait4", "waitid"):
        child = _signed(args[0]) if name == "wait4" else _signed(args[1]) if args[0] == os.P_PID else 0
        return Syscall("wait", timed=False, child=child if child > 0 else None)
    if name.endswith("nanosleep"):
        return Syscall("sleep", timed=True)
    return Syscall("open" if name.startswith("open") else "other")


def stack_pointer(text: str) -> int | None:
    """Return the stack pointer in the text of a thread's `syscall` file, or None for a running thread."""
    fields = text.split()
    return int(fields[-2], 16) if len(fields) >= 3 else None


def from_wchan(wchan: str) -> Syscall | None:
    """Return the kind of system call that a thread sleeping in this kernel function is in, if we know it."""
    return next((Syscall(kind) for fragment, kind in _BY_WCHAN if fragment in wchan), None)


def _signed(register: int) -> int:
    return ctypes.c_int(register).value
