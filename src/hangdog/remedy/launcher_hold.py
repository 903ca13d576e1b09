"""Keeps a launcher from killing a rank that is writing its state.

When a rank has died, torchrun, torch's `spawn` and DeepSpeed's launcher give the others 30 s, whatever their settings,
and then send KILL. So a KILL that any Python of the job sends to such a rank waits until the save is over.

The sender is never suspended. It waits only while the supervisor lives and keeps renewing its list of the writers.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from ..probe import hooks, lifecycle, server, wire

LEASE_S = 60.0
GRACE_S = 30.0  # for the TERM that the rank has held back until the end of the save
POLL_S = 0.1


def install() -> None:
    hooks.observe(os, "kill", _before_kill)
    hooks.observe(os, "killpg", lambda group, number: _before_kill(-group, number))


def _before_kill(target: int, number: int) -> None:
    """Wait before KILL goes to a rank that is saving, or to its process group if `target` is negative."""
    if number != _signal.SIGKILL:
        return
    writers = [pid for pid in _writers() if pid == target or (target < 0 and _group_of(pid) == -target)]
    if os.getpid() in writers:
        return
    deadline = time.monotonic() + GRACE_S
    supervisor = os.path.join(lifecycle._folder, wire.SUPERVISOR)
    while any(map(_group_of, writers)) and time.monotonic() < deadline and server.supervisor_lives(supervisor):
        if _writers():
            deadline = time.monotonic() + GRACE_S
        time.sleep(POLL_S)


def _writers() -> list[int]:
    """Return the pids of the ranks that are saving now, according to the supervisor."""
    try:
        with open(os.path.join(lifecycle._folder, wire.WRITERS)) as file:
            is_recent = abs(time.time() - os.fstat(file.fileno()).st_mtime) < LEASE_S
            return list(map(int, file.read().split())) if is_recent else []
    except FileNotFoundError:
        return []


def _group_of(pid: int) -> int | None:
    """Return the process group of a living process, or None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            state, _, group, *_ = stat.read().rpartition(b") ")[2].split()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else int(group)
