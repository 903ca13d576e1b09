"""Looks for reasons not to replace a loader's workers.

Replaying is sound only if a sample depends on nothing but its index and on random streams. No inspection can tell a
harmless cache from a position in a stream, so where a worker's dataset has changed, new workers fetch one of its
batches again, from the same random states, and must get the same bytes. Checking every dataset so was rejected: it
would refuse those that draw on the system's entropy or the clock, and fetch more than is needed.
"""

from __future__ import annotations

import os
import platform
import signal
import sys
import time
from pathlib import Path
from typing import Any

from ...probe import wire
from . import files, pool, worker, worker_status

CHECK_S, CHECK_FETCHES = 60.0, 10  # the check gets this long, and the time of so many fetches more
STILL_S = 0.1

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128
_WAKING_SIGNALS = sum(1 << number - 1 for number in (signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2))


def unfinished_file(pids: set[int]) -> str | None:
    """Return a reason not to kill these workers if one of them is writing a file, and else None."""
    for pid in sorted(pids):
        if worker_status.state(pid) != worker_status.IDLE and (path := files.being_written(pid)):
            return f"worker {pid} is half way through writing {path}, which a new worker could take for whole"
    return None


def state_in_workers(iterator: Any, context: Any) -> str | None:
    """Return a reason not to replace the workers if their dataset may keep state in them, and else None."""
    recorded_fetches = [worker_status.recorded_fetch(each.pid) for each in iterator._workers]
    known = [recorded_fetch for recorded_fetch in recorded_fetches if recorded_fetch]
    if not known:
        return None
    statuses: list[int | None] = [None]
    if all(recorded_fetch.digest is not None for recorded_fetch in known):
        seconds = CHECK_S + CHECK_FETCHES * max(recorded_fetch.seconds for recorded_fetch in known)
        statuses = pool.run_aside(iterator, context, worker.RefetchInit(iterator, recorded_fetches), seconds)
    if worker.DIFFERS in statuses:
        return (
            "a new worker gives other samples for the same indices and seeds, as if the dataset keeps state in its "
            "workers, so new ones could repeat or skip samples"
        )
    if any(status != worker.AGREES for status in statuses):
        return "the dataset may keep state in its workers, and no batch could be fetched again to check"
    return None


def is_stopped(pid: int) -> bool:
    """Return whether a signal has suspended the process.

    A debugger's stop does not count: somebody is at work there.
    """
    return _status(f"/proc/{pid}").get("State", "").startswith("T")


def is_deadlocked(pid: int) -> bool:
    """Return whether each thread of the process waits, without a time-out, for another of its threads.

    The supervisor proves much more, but only once the job has gone quiet for long enough.
    """
    before = _endless_waits(pid)
    if before is None:
        return False
    time.sleep(STILL_S)
    return before == _endless_waits(pid)


def _endless_waits(pid: int) -> dict[str, str] | None:
    """Return how often each thread of the process has slept, by tid, or None if any may wake or cannot be read."""
    waits = {}
    try:
        with open(f"{worker_status.FOLDER}/{pid}{wire.PAGE}", "rb") as page:
            helper = int.from_bytes(os.pread(page.fileno(), 8, 8 * wire.HELPER_TID), sys.byteorder)
        for tid in set(os.listdir(f"/proc/{pid}/task")) - {str(helper)}:
            number, _, operation, _, timeout, *_ = Path(f"/proc/{pid}/task/{tid}/syscall").read_text().split()
            status = _status(f"/proc/{pid}/task/{tid}")
            endless = number == _FUTEX and int(operation, 16) & _FUTEX_PRIVATE and not int(timeout, 16)
            if not endless or not status["State"].startswith("S") or int(status["SigCgt"], 16) & _WAKING_SIGNALS:
                return None
            waits[tid] = status["voluntary_ctxt_switches"]
    except (OSError, ValueError, KeyError):
        return None
    return waits


def _status(task: str) -> dict[str, str]:
    try:
        lines = Path(task, "status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
