"""Two looks at a job that we did not start, and samples of its main threads in between. It only reads."""

import contextlib
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
from msgspec.structs import replace

from ...deadline import each_within, within
from ...model.base import Stack, UsageError
from ...model.evidence import Evidence, Snapshot
from ...model.processes import Process
from ...model.ranks import NUMBERED
from ...probe import wire
from .. import pyspy
from ..gpu.nvml import GpuWatcher
from ..kernel import procfs
from ..look import JobReader
from ..observer import NodeObserver
from ..probe_client.probes import Page, Probes
from . import finished_ranks, output, ptrace, spied_ranks, spied_threads
from .relatives import Machine, is_python

SEARCH_S = 5.0
STACKS_S = 2.5  # for all the processes of one look
OUTPUT_S = 1.0
READERS = 8
MOST_SAMPLED = 16

T = TypeVar("T")


@dataclass(frozen=True)
class _Found:
    """Holds a job's pids, the pipes and files that it shares with other processes, and hangdog's own pids."""

    pids: list[int]  # the job's first process first
    outside: set[str]  # the channels that it shares with strangers
    supervisors: set[int]  # with their own side processes


def observe(pid: int, watch_s: int) -> Evidence:
    """Watch the job that contains process `pid` for `watch_s` seconds, and return the evidence for a diagnosis."""
    try:
        found = within(SEARCH_S, _find, pid)
    except TimeoutError as error:
        raise UsageError(f"/proc did not answer within {SEARCH_S:g} s: a process is stuck in the kernel") from error
    with contextlib.ExitStack() as stack:
        probes = Probes(_probe_folder(found.pids) or Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(probes.close)
        gpus = stack.enter_context(contextlib.closing(GpuWatcher(socket.gethostname())))
        return _Observer(found, probes, gpus).evidence(watch_s)


def _find(pid: int) -> _Found:
    leader = re.search(r"^Tgid:\s+(\d+)", procfs.read(f"/proc/{pid}/status") or "", re.M)  # it may be a thread's id
    machine = Machine()
    pids = machine.job_of(int(leader[1])) if leader else []
    if not pids:
        if leader and int(leader[1]) in machine.hangdogs:
            raise UsageError(f"process {pid} is hangdog's own, and has no job running now")
        raise UsageError(f"there is no process {pid} here: attach on the job's own machine, and inside its container")
    if not any(map(is_python, pids)):
        raise UsageError(f"neither process {pid} nor any that it started is running Python")
    return _Found(pids, machine.shared_with_strangers(pids), machine.hangdogs)


def _probe_folder(pids: list[int]) -> Path | None:
    """Return the folder that hangdog's probes in these processes write to, or None. Another user's is not trusted."""
    for pid in pids:
        for target in procfs.channels(pid):
            with contextlib.suppress(OSError):
                if target.endswith(f"/{pid}{wire.PAGE}") and Path(target).parent.stat().st_uid == os.getuid():
                    return Path(target).parent if _speaks_our_version(pid, target) else None
    return None


def _speaks_our_version(pid: int, path: str) -> bool:
    with contextlib.closing(Page(pid, path)) as page:
        page.refresh()
        return page.notes.get("version") == wire.VERSION


class _Observer:
    def __init__(self, found: _Found, probes: Probes, gpus: GpuWatcher) -> None:
        self._pids, self._supervisors, started = found.pids, found.supervisors, _started(found.pids)
        self._reader = JobReader(socket.gethostname(), probes, started, found.outside)
        self._node = NodeObserver(self._reader, gpus, self._current_pids, started)
        self._claims: dict[int, spied_ranks.Claim] = {}
        self._failures: dict[int, pyspy.Unreadable] = {}

    def evidence(self, watch_s: int) -> Evidence:
        asleep = {pid: procfs.asleep_s(pid) for pid in self._pids}  # before a probe's answer can wake it
        first = self._look()
        self._reader.describe_calls(first, thorough=False)
        trainers = _trainers(first)
        samples = _watch(trainers[:MOST_SAMPLED], watch_s)
        last = self._look()
        for process in last.processes:
            if process.main:
                process.main.visited = samples.get(process.pid, ())
        self._reader.describe_calls(last, thorough=True)
        with contextlib.suppress(TimeoutError):
            within(OUTPUT_S, output.add_errors, last.processes)
        last.gaps += self._gaps(last)
        slept_s = _longest_sleep(trainers, asleep)
        quiet_s = slept_s + last.time - first.time if slept_s > watch_s else None
        evidence = self._node.evidence((first, last), ask_nccl=True)
        return replace(evidence, origin="attach", quiet_s=quiet_s, sampled_only=True)

    def _look(self) -> Snapshot:
        """Take a snapshot of the job's threads, using py-spy for Python processes without hangdog's injected probe."""
        pids, probes = self._current_pids(), self._reader.probes
        probes.refresh()
        probed = {pid for pid, page in probes.pages.items() if page.is_attended}
        # Stacks come before /proc, so that an unchanged switch count vouches for the second look's stack.
        spied = _for_each(self._dump, [pid for pid in pids if is_python(pid) and pid not in probed])
        snapshot = self._node.look(pids, thorough=True)
        unprobed = [process for process in snapshot.processes if process.probe != "answered" and not process.exit]
        for process in unprobed:
            spied_threads.add(process, spied.get(process.pid, ()))
        spied_threads.adopt_from_forkservers(snapshot.processes)
        if not self._reader.probes.pages:
            self._add_ranks(snapshot, unprobed)
        return snapshot

    def _current_pids(self) -> list[int]:
        """Return the job's pids, including processes started since we attached, and excluding hangdog's own."""
        self._pids = list(dict.fromkeys(each for pid in self._pids for each in (pid, *procfs.descendants(pid))))
        ours = {os.getpid(), *procfs.descendants(os.getpid()), *self._supervisors}
        return [pid for pid in self._pids if pid not in ours]

    def _add_ranks(self, snapshot: Snapshot, unprobed: list[Process]) -> None:
        nameless = [p.pid for p in unprobed if p.joined and p.rank is None and p.pid not in self._claims]
        self._claims |= _for_each(spied_ranks.claim, nameless)
        if not spied_ranks.assign(snapshot.processes, self._claims):
            snapshot.gaps += (NUMBERED,)
        else:
            snapshot.processes += finished_ranks.find(snapshot.processes)

    def _dump(self, pid: int) -> Sequence[pyspy.SpiedThread]:
        try:
            self._failures.pop(pid, None)
            return pyspy.dump(pid)
        except pyspy.Unreadable as error:
            self._failures[pid] = error
            return ()

    def _gaps(self, snapshot: Snapshot) -> tuple[str, ...]:
        lacking = {p.pid for p in snapshot.processes if p.main and not p.main.stack}
        failures = [(pid, error) for pid, error in self._failures.items() if pid in lacking]
        if any(error.denied for _, error in failures):
            return (ptrace.advice(self._pids[0]),)
        return tuple(f"The stacks of process {pid} could not be read: {error}." for pid, error in failures[:1])


def _trainers(snapshot: Snapshot) -> list[Process]:
    """Return the Python processes that are not multiprocessing workers, those with a rank first."""
    found = [p for p in snapshot.processes if p.main and p.main.stack and (p.joined or not p.multiprocessing)]
    return sorted(found, key=lambda process: process.rank is None)


def _watch(processes: list[Process], seconds: int) -> dict[int, tuple[Stack, ...]]:
    """Sample each process's main thread for `seconds`, and return its stacks by pid. It always takes that long."""
    until = time.monotonic() + seconds
    pids = [process.pid for process in processes]
    samples = each_within(seconds + pyspy.DUMP_S, lambda pid: pyspy.sample(pid, seconds), pids)
    time.sleep(max(0.0, until - time.monotonic()))
    return samples


def _longest_sleep(trainers: list[Process], asleep: dict[int, float | None]) -> float:
    """Return the longest time in `asleep` (seconds by pid) of any rank or, without ranks, of the last of `trainers`."""
    ranks = [process for process in trainers if process.rank is not None]
    return max((asleep.get(process.pid) or 0.0 for process in ranks or trainers[-1:]), default=0.0)


def _for_each(function: Callable[[int], T], pids: list[int]) -> dict[int, T]:
    """Call `function` for as many pids as there is time for, a few at once, and return the results by pid."""
    until = time.monotonic() + STACKS_S
    with ThreadPoolExecutor(READERS) as pool:
        results = pool.map(lambda pid: [function(pid)] if time.monotonic() < until else [], pids)
        return {pid: result[0] for pid, result in zip(pids, results, strict=True) if result}


def _started(pids: list[int]) -> float:
    """Return when the oldest Python process among `pids` started. A newer source file may not be the code that runs."""
    times = []
    for pid in filter(is_python, pids):
        with contextlib.suppress(psutil.Error):
            times.append(psutil.Process(pid).create_time())
    return min(times, default=0.0) + 1  # the boot time, which this counts from, is in whole seconds
