"""Kills trainers that are on their way out and only wait, once their state is saved and the job is to be restarted.

A rank that has raised waits for its threads before it exits. One whose handler only takes note of TERM stays in its
collective until the launcher kills it, which torchrun does after 30 s. A process that still computes or writes, as for
a checkpoint of its own, is left alone, and one that may await a tracker's server gets longer. The launcher is not
touched, and reacts as it would have.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Probes
from ...probe import wire

IDLE_S = 0.7
UPLOAD_IDLE_S = 15
WEB_PORTS = (80, 443)
IDLE_CPU_S = 0.05  # Threads that poll use this much.


class Stragglers:
    """Watches the trainers of one attempt from its save on. Its method can block."""

    def __init__(self, probes: Probes, was_sent_term: Callable[[int], bool]) -> None:
        self._probes, self._was_sent_term = probes, was_sent_term
        self._last_work: dict[int, tuple[float, float, int]] = {}  # by pid: when, and the CPU time and I/O by then
        self._deaf_since: dict[int, float] = {}

    def end_idle(self) -> None:
        """Kill each trainer that has failed or has been sent TERM, and has since done nothing for `IDLE_S`."""
        self._probes.refresh()
        now = time.monotonic()
        for page in [each for each in self._probes.pages.values() if each.notes.get("armed")]:
            idle_since, ending = self._idle_since(page.pid, now), page.notes.get("ending")
            if (has_term := self._was_sent_term(page.pid)) and page.notes.get("handles_term") and not ending:
                idle_since = self._deaf_since.setdefault(page.pid, now)  # A wait for a GPU spins, and runs no handler.
            if (has_term or ending == "failed") and now - idle_since >= IDLE_S:
                if ending and now - idle_since < UPLOAD_IDLE_S and _talks_to_a_server(page.pid):
                    continue
                with contextlib.suppress(ProcessLookupError):
                    os.kill(page.pid, signal.SIGKILL)

    def _idle_since(self, pid: int, now: float) -> float:
        ours = {page.counters[wire.HELPER_TID] for page in self._probes.pages.values()}  # They answer our requests.
        tasks = [(each, tid) for each in (pid, *procfs.descendants(pid)) for tid in procfs.thread_ids(each)]
        threads = [thread for each, tid in tasks if tid not in ours and (thread := procfs.read_thread(each, tid))]
        cpu_s, io_bytes = sum(each.cpu_s for each in threads), sum(each.io_bytes or 0 for each in threads)
        since, cpu_before, io_before = self._last_work.get(pid, (now, cpu_s, -1))
        if io_bytes != io_before or cpu_s - cpu_before > IDLE_CPU_S or any(each.state in "RD" for each in threads):
            self._last_work[pid] = now, cpu_s, io_bytes
            return now
        return since


def _talks_to_a_server(pid: int) -> bool:
    """Return whether a process or its helper has a connection to a web server, as a tracker has for its last upload."""
    for each in (pid, *procfs.descendants(pid)):
        with contextlib.suppress(psutil.Error):
            connections = psutil.Process(each).net_connections("tcp")
            if any(one.status == psutil.CONN_ESTABLISHED and one.raddr[1] in WEB_PORTS for one in connections):
                return True
    return False
