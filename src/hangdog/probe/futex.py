"""Reads when a thread's timed wait on a futex will end. The supervisor uses it too, where it may read the job."""

from __future__ import annotations

import sys
import time

_WAIT_UNTIL, _ON_REAL_TIME, _OPERATION = 9, 256, 127  # from linux/futex.h


def time_left(pid: int | str, syscall: bytes) -> float:
    """Return the seconds until the call in a thread's `syscall` file times out. It is 0 where that cannot be told."""
    try:
        _, _, operation, _, pointer = (int(field, 0) for field in syscall.split()[:5])
        if operation & _OPERATION != _WAIT_UNTIL:
            return 0.0
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            memory.seek(pointer)
            seconds = int.from_bytes(memory.read(8), sys.byteorder)
    except (OSError, ValueError, OverflowError):
        return 0.0
    return max(0.0, seconds - (time.time() if operation & _ON_REAL_TIME else time.monotonic()))
