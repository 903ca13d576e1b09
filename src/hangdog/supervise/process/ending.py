"""Ends every process of the job: TERM and CONT, a grace period, then KILL."""

import contextlib
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Probes
from ...deadline import each_within
from ...model.threads import Thread

POLL_S = 0.05
DEAF_AFTER_S = 2.0
KILL_WAIT_S = 20.0  # one that is stuck in the kernel survives KILL
TRACKER_S = 1.0


def end_processes(
    pids: Callable[[], list[int]],
    wait: Callable[[float], None],
    grace_s: float,
    is_due_term: Callable[[int], bool],
    hung: Collection[int],
) -> list[int]:
    """Send TERM and then KILL to the processes that `pids` lists, and return those that outlived KILL.

    `hung` are the processes whose main threads are stuck: once they have shown that they cannot run a handler,
    there is nothing to wait for.
    """
    began = time.monotonic()
    before = {pid: procfs.read_thread(pid, pid) for pid in hung}
    told: set[psutil.Process] = set()
    first = True
    while (living := _living(pids())) and time.monotonic() - began < grace_s:
        due = {each for each in living if is_due_term(each.pid)} - told
        _send(due, signal.SIGTERM)
        _send(living if first else due, signal.SIGCONT)
        told, first = told | due, False
        wait(POLL_S)
        if time.monotonic() - began > DEAF_AFTER_S and _are_deaf(before):
            break
    trackers = each_within(TRACKER_S, _is_tracker, pids())
    began = time.monotonic()
    while (living := _living(pids())) and time.monotonic() - began < KILL_WAIT_S:
        # multiprocessing's tracker clears up after the others, once they are gone.
        patient = time.monotonic() - began < TRACKER_S
        _send((each for each in living if not (patient and trackers.get(each.pid))), signal.SIGKILL)
        wait(POLL_S)
    wait(0)
    return [each.pid for each in living]


def suspend_ranks(probes: Probes) -> None:
    """Send STOP to this node's ranks, so that none of them runs the job's code before it is killed."""
    _send(_living([pid for pid, page in probes.pages.items() if "rank" in page.notes]), signal.SIGSTOP)


def _living(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                found.append(process)
    return found


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil checks that the pid is still the same process


def _are_deaf(before: dict[int, Thread | None]) -> bool:
    pairs = [(then, procfs.read_thread(pid, pid)) for pid, then in before.items() if then]
    left = [(then, now) for then, now in pairs if now and now.state != "Z"]
    return bool(left) and all(
        now.state == "S"
        and now.syscall == then.syscall
        and now.io_bytes == then.io_bytes
        and now.cpu_s - then.cpu_s < 0.03
        for then, now in left
    )


def _is_tracker(pid: int) -> bool:
    return "resource_tracker" in (procfs.read(f"/proc/{pid}/cmdline") or "")
