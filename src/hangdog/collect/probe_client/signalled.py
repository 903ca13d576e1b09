"""Stacks from a process whose probe cannot answer, because one of its threads holds the GIL.

faulthandler needs no GIL, but it reads frames that a running thread is changing, and about one signal in
20,000 to such a thread crashes it. So a thread is signalled only where it sleeps without a time-out, or
once, when the job has stalled. All threads are never dumped at once, which crashes far more often.

No signal is sent unless the handler and its file are still ours. The probe tells of what the job's Python code takes.
A handler that native code sets cannot be read from outside, but runtimes that catch everything, such as Go's, also
catch the signals next to ours.
"""

import os
import time

from ...model.processes import Process
from ...model.threads import Thread
from ...probe import wire
from ..kernel import procfs, syscalls
from .notes import printed_frames
from .probes import Probes

WAIT_S = 0.2
MOST_THREADS = 4

# Calls that go on after a handler has run. Native code would see a sleep, poll, pause or sigwait end early.
_RESTARTED = ("futex", "read", "write", "wait", "lock", "accept", "connect", "open")


def add_stacks(process: Process, probes: Probes, stalled: bool) -> None:
    """Fill in the stacks of those threads that can be signalled without harm."""
    wanted = [thread for thread in process.threads if _worth_waking(thread, process, stalled)]
    for thread in wanted[:MOST_THREADS]:
        if not _handler_is_ours(process.pid, probes):
            return
        if procfs.blocks(process.pid, thread.tid, wire.DUMP_SIGNAL):
            continue  # it would wait for the job's sigwait or signalfd
        os.truncate(probes.file(process.pid, wire.DUMP), 0)
        if syscalls.signal_thread(process.pid, thread.tid, wire.DUMP_SIGNAL):
            thread.signalled = True
            thread.stack = printed_frames(_settled_dump(process.pid, probes))


def _handler_is_ours(pid: int, probes: Probes) -> bool:
    page = probes.pages.get(pid)
    if page is None:
        return False
    page.refresh()
    below, ours, above = (procfs.catches(pid, wire.DUMP_SIGNAL + offset) for offset in (-1, 0, 1))
    return bool(page.counters[wire.OWNS_SIGNAL] and ours and not (below or above) and page.has_dump_file())


def _worth_waking(thread: Thread, process: Process, stalled: bool) -> bool:
    if thread.state == "R":
        return stalled
    if thread.syscall is None or thread.syscall.kind not in _RESTARTED:
        return False
    for_good = thread.syscall.kind == "futex" and thread.syscall.timed is False
    return thread.tid == process.pid and thread.state == "S" and (stalled or for_good)


def _settled_dump(pid: int, probes: Probes) -> str:
    """The dump's text, once it has stopped growing."""
    text, deadline = "", time.monotonic() + WAIT_S
    while time.monotonic() < deadline:
        time.sleep(0.01)
        text, before = probes.read_dump(pid), text
        if text and text == before:
            break
    return text
