"""Adds what is inside each thread's call: the native function and frames, the operands' shapes, and library versions.

It comes after all else in a look, since native frames can only be read while the process is paused.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from ..deadline import each_within
from ..libraries import c10d, cpython, role_on, users
from ..model.base import Frame, Stack
from ..model.processes import Process
from ..model.threads import LockFile, Polled, Thread
from ..probe import wire
from . import pyspy, versions
from .kernel import procfs
from .probe_client.probes import Message, Probes
from .source.reader import SourceReader

ANSWER_S = 3.0
MOST_THREADS = 32  # of one process
MOST_PAUSED = 3  # processes in one look


def add_to(
    processes: Collection[Process], before: Mapping[int, Thread], probes: Probes, source: SourceReader
) -> list[str]:
    """Describe the calls of these processes' threads, and return messages on what could not be read.

    `before` has the threads of the previous look, by tid.
    """
    threads = {process.pid: found for process in processes if (found := _worth_describing(process))}
    wanted = [process for process in processes if process.pid in threads]
    requests = {each.pid: _request(threads[each.pid], source) for each in wanted if each.probe == "answered"}
    for pid, answer in probes.ask(requests, ANSWER_S).items():
        for thread in threads[pid]:
            if told := (answer or {}).get("threads", {}).get(thread.ident):
                _apply(thread, told, processes)
    in_one_call = [each for each in wanted if any(_stays_in_native_code(t, before) for t in threads[each.pid])]
    in_one_call = [each for each in in_one_call if not _seems_to_wait_in_python(each, threads[each.pid], source)]
    gaps = _add_native_stacks(in_one_call)
    for process in wanted:
        if process.probe != "answered" and process in in_one_call[:MOST_PAUSED]:
            _add_from_memory(process, threads[process.pid], source)
        frames = (frame for thread in process.threads for frame in (*thread.inside, *thread.stack))
        process.versions = versions.of_files({frame.file for frame in frames})
    return gaps


def _worth_describing(process: Process) -> list[Thread]:
    """Return the threads that are neither a library's own in the background, nor in a collective."""
    threads = (each for each in process.threads if each.stack and role_on(each.stack) is None)
    return [each for each in threads if not c10d.C10D.on(each.stack[:1])][:MOST_THREADS]


def _request(threads: list[Thread], source: SourceReader) -> wire.Request:
    return {"ask": "calls", "threads": {each.ident or 0: _site(each, source) for each in threads}}


def _site(thread: Thread, source: SourceReader) -> dict[str, Any]:
    top, own = thread.stack[0], next(iter(users(cpython.since_its_start(thread.stack))), thread.stack[0])
    lines = source.read([top, own])
    return {
        "at": msgspec.structs.astuple(top),
        "calls": lines[top].site.get("calls", []) if top in lines else [],
        "own": (own.file, own.function),
        "operands": lines[own].operands if own in lines else [],
        "running": thread.state == "R",
    }


def _apply(thread: Thread, told: Message, processes: Collection[Process]) -> None:
    thread.callee = Frame(*told["callee"]) if told["callee"] else None
    thread.operands, thread.sample = dict(told["operands"]), told["sample"]
    thread.in_one_call = told.get("in_one_call", False)
    visited = Counter(msgspec.convert(told["visited"], list[Stack]))
    thread.visited += tuple(stack for stack, _ in visited.most_common() if stack)
    # With a time-out, Python polls a socket before it reads, and /proc does not say which.
    if told["socket"] and thread.syscall and thread.syscall.kind == "poll" and thread.syscall.timed:
        fd, receives = told["socket"]
        thread.subjects += (Polled(reads=(fd,)) if receives else Polled(writes=(fd,)),)
    if told["lock_file"]:
        path, is_soft = told["lock_file"]
        thread.subjects += (LockFile(is_soft, tuple(_having_open(path, processes))),)


def _having_open(path: str, processes: Collection[Process]) -> Iterator[int]:
    """Yield the processes that have a file of that name open. No path is resolved, as its file system may be stuck."""
    ending = f"/{os.path.basename(path)}"
    return (each.pid for each in processes if any(name.endswith(ending) for name in procfs.channels(each.pid)))


def _stays_in_native_code(thread: Thread, before: Mapping[int, Thread]) -> bool:
    """Return whether a thread has been in one call since the previous look, which its Python frames do not explain."""
    earlier, call = before.get(thread.tid), thread.syscall
    if earlier is None or {earlier.stack, *thread.visited} != {thread.stack} or thread.subjects:
        return False
    if thread.holds_gil or thread.state == earlier.state == "R":
        return True
    return bool(call and call.kind == "futex" and not call.semaphore and not cpython.waits_for_a_thread(thread.stack))


def _seems_to_wait_in_python(process: Process, threads: list[Thread], source: SourceReader) -> bool:
    """Return whether each thread of a process without a probe is at a lock's `with`, or the process is a rank."""
    if process.probe != "absent" or any(each.holds_gil or each.state == "R" for each in threads):
        return False
    lines = source.read(each.stack[0] for each in threads)
    others = (each.stack for each in threads if not cpython.waits_for_a_thread(each.stack))
    return process.joined or all(stack[0] in lines and lines[stack[0]].source.target for stack in others)


def _add_native_stacks(processes: list[Process]) -> list[str]:
    # py-spy would keep the other threads paused while it waits for one that the kernel does not let go.
    stoppable = (each for each in processes if not any(thread.state in ("D", "T") for thread in each.threads))
    chosen = [each for each in stoppable if not any(group.pending for group in each.memberships)][:MOST_PAUSED]
    dumps = each_within(pyspy.NATIVE_S + 1, _native_dump, [each.pid for each in chosen])
    for process in chosen:
        if isinstance(dump := dumps.get(process.pid, "py-spy did not answer"), str):
            return [f"The native frames of process {process.pid} could not be read: {dump}."]
        for thread in process.threads:
            thread.native_stack = dump.get(thread.tid, ())
    return []


def _native_dump(pid: int) -> dict[int, Stack] | str:
    try:
        return pyspy.native_stacks(pid)
    except pyspy.Unreadable as error:
        return error.brief


def _add_from_memory(process: Process, threads: list[Thread], source: SourceReader) -> None:
    """Add the operands and the dataset's index to the threads of a process that cannot be asked for them."""
    try:
        spied = {each.thread_id: each for each in pyspy.dump(process.pid, "--locals")}
    except pyspy.Unreadable:
        return
    for thread in threads:
        if told := spied.get(thread.ident or 0):
            site = _site(thread, source)
            thread.operands = told.arrays(process.pid, site["own"], [text for text, _ in site["operands"]])
            thread.sample = told.sample
