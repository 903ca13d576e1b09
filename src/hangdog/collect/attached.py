"""Two looks at a job that we did not start, and samples of its main threads in between. It only reads."""

import contextlib
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import TypeVar

import psutil

from ..deadline import each_within, within
from ..libraries.cpython import FORK_SERVER, is_multiprocessing
from ..model.base import UsageError
from ..model.evidence import FORMAT, Evidence, Snapshot
from ..model.processes import Process
from ..model.ranks import NUMBERED
from ..model.threads import Thread
from ..probe import wire
from . import answers, output, procfs, ptrace, pyspy, spied_ranks, syscalls
from .gpu_use import GpuUse
from .job import JobReader
from .nvml import GpuWatcher
from .probes import Page, Probes
from .relatives import Machine, is_python

SEARCH_S = 5.0
STACKS_S = 2.5  # for all the processes of one look
GPU_S = 1.0
OUTPUT_S = 1.0
READERS = 8
MOST_SAMPLED = 16

T = TypeVar("T")


def observe(pid: int, watch_s: int) -> Evidence:
    try:
        pids, outside = within(SEARCH_S, _find, pid)
    except TimeoutError as error:
        raise UsageError(f"/proc did not answer within {SEARCH_S:g} s: a process is stuck in the kernel") from error
    with contextlib.ExitStack() as stack:
        probes = Probes(_probe_folder(pids) or Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(probes.close)
        gpus = stack.enter_context(contextlib.closing(GpuWatcher(socket.gethostname())))
        return _Observer(pids, outside, probes, gpus).evidence(watch_s)


def _find(pid: int) -> tuple[list[int], set[str]]:
    leader = re.search(r"^Tgid:\s+(\d+)", procfs.read(f"/proc/{pid}/status") or "", re.M)  # it may be a thread's id
    machine = Machine()
    pids = machine.job_of(int(leader[1])) if leader else []
    if not pids:
        raise UsageError(f"there is no process {pid} here: attach on the job's own machine, and inside its container")
    if not any(map(is_python, pids)):
        raise UsageError(f"neither process {pid} nor any that it started is running Python")
    return pids, machine.shared_with_strangers(pids)


def _probe_folder(pids: list[int]) -> Path | None:
    """A probe keeps its page open. Another user's answers are not to be trusted, so their probe is left alone."""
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
    def __init__(self, pids: list[int], outside: set[str], probes: Probes, gpus: GpuWatcher) -> None:
        self._pids, self._gpus = pids, gpus
        self._reader = JobReader(socket.gethostname(), probes, _started(pids), outside, may_signal=False)
        self._gpu_use = GpuUse(probes)
        self._claims: dict[int, spied_ranks.Claim] = {}
        self._failures: dict[int, pyspy.Unreadable] = {}

    def evidence(self, watch_s: int) -> Evidence:
        asleep = {pid: procfs.asleep_s(pid) for pid in self._pids}  # before a probe's answer can wake it
        first = self._look()
        began = time.monotonic()
        trainers = [p for p in first.processes if p.main and p.main.stack and (p.joined or not p.multiprocessing)]
        trainers.sort(key=lambda process: process.rank is None)
        sampled = [process.pid for process in trainers[:MOST_SAMPLED]]
        samples = each_within(watch_s + pyspy.DUMP_S, lambda pid: pyspy.sample(pid, watch_s), sampled)
        time.sleep(max(0.0, began + watch_s - time.monotonic()))
        last = self._look()
        for process in last.processes:
            if process.main:
                process.main.visited = samples.get(process.pid, ())
        with contextlib.suppress(TimeoutError):
            within(OUTPUT_S, output.add_errors, last.processes)
        last.gaps += self._gaps(last)
        sleeps = [asleep.get(p.pid) for p in [p for p in trainers if p.rank is not None] or trainers[-1:]]
        known = [seconds for seconds in sleeps if seconds is not None and seconds > watch_s]
        return Evidence(
            FORMAT,
            "attach",
            (first, last),
            sources=self._reader.sources((first, last)),
            quiet_s=max(known) + last.time - first.time if known else None,
        )

    def _look(self) -> Snapshot:
        """Stacks come before /proc, so that an unchanged switch count vouches for the second look's stack."""
        self._pids = list(dict.fromkeys(each for pid in self._pids for each in (pid, *procfs.descendants(pid))))
        ours = {os.getpid(), *procfs.descendants(os.getpid())}
        pids = [pid for pid in self._pids if pid not in ours]
        spied = _for_each(self._dump, [pid for pid in pids if is_python(pid)])
        snapshot = self._reader.look(pids, thorough=True)
        unprobed = [process for process in snapshot.processes if process.probe != "answered" and not process.exit]
        for process in unprobed:
            process.joined |= spied_ranks.has_joined(process)  # by its threads' own names, which are replaced below
            _add_stacks(process, spied.get(process.pid, ()))
            process.joined |= spied_ranks.has_joined(process)
            process.multiprocessing |= bool(process.main and is_multiprocessing(process.main.stack))
        _adopt_from_forkservers(snapshot.processes)
        if not self._reader.probes.pages:
            nameless = [p.pid for p in unprobed if p.joined and p.rank is None and p.pid not in self._claims]
            self._claims |= _for_each(spied_ranks.claim, nameless)
            if not spied_ranks.assign(snapshot.processes, self._claims):
                snapshot.gaps += (NUMBERED,)
        reading = self._gpus.sample(GPU_S)
        snapshot.gpus, snapshot.gaps = reading.gpus, snapshot.gaps + reading.gaps
        self._gpu_use.update(reading.gpus, lambda: pids, insist=True)
        self._gpu_use.add_to(snapshot)
        self._gpu_use.update(reading.gpus, lambda: pids, insist=True)
        self._gpu_use.add_to(snapshot)
        return snapshot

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


def _for_each(function: Callable[[int], T], pids: list[int]) -> dict[int, T]:
    """A few at a time, for as many as there is time for."""
    until = time.monotonic() + STACKS_S
    with ThreadPoolExecutor(READERS) as pool:
        results = pool.map(lambda pid: [function(pid)] if time.monotonic() < until else [], pids)
        return {pid: result[0] for pid, result in zip(pids, results, strict=True) if result}


def _started(pids: list[int]) -> float:
    """When its first Python began: a source file that is newer may not be the one that runs."""
    times = []
    for pid in filter(is_python, pids):
        with contextlib.suppress(psutil.Error):
            times.append(psutil.Process(pid).create_time())
    return min(times, default=0.0) + 1  # the boot time, which this counts from, is in whole seconds


def _add_stacks(process: Process, spied: Sequence[pyspy.SpiedThread]) -> None:
    by_tid = {thread.tid: thread for thread in process.threads}
    view, made_up = procfs.KernelView(process), count(-1, -1)
    if any(told.os_thread_id not in by_tid for told in spied):
        texts = {tid: procfs.read(f"/proc/{process.pid}/task/{tid}/syscall") or "" for tid in by_tid}
        view.stack_pointers = {tid: at for tid, text in texts.items() if (at := syscalls.stack_pointer(text))}
    for told in spied:
        tid = told.os_thread_id if told.os_thread_id in by_tid else None
        tid = tid or answers.owner_of_stack(told.thread_id, view, set(by_tid))
        if tid is None and (told.name == "MainThread" or len(spied) == 1):
            tid = process.pid
        # One that we cannot match stays as a thread in an unknown state, which no proof can get past.
        thread = by_tid.get(tid or 0) or Thread(next(made_up))
        by_tid[thread.tid] = thread
        thread.ident, thread.stack = told.thread_id, told.stack
        if thread.tid != process.pid:  # the kernel's name for a main thread tells what the process is for
            thread.name = told.name or thread.name
    for thread in by_tid.values():
        thread.native = bool(spied) and thread.ident is None and thread.tid != process.pid
    process.threads = tuple(by_tid.values())


def _adopt_from_forkservers(processes: Sequence[Process]) -> None:
    servers = {
        process.pid: process.parent
        for process in processes
        if process.main
        and not process.multiprocessing
        and any(frame in FORK_SERVER for frame in process.main.stack[:2])
    }
    for process in processes:
        if process.parent in servers:
            process.parent = servers[process.parent]
