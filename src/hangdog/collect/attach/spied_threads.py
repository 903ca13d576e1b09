"""Puts what py-spy saw of a process's Python threads together with the kernel's view of it."""

from collections.abc import Iterator, Sequence
from itertools import count

from ...libraries.cpython import FORK_SERVER, is_multiprocessing
from ...model.processes import Process
from ...model.threads import Thread
from ..kernel import procfs, syscalls
from ..probe_client import answers
from .pyspy import SpiedThread
from .spied_ranks import has_joined


def add(process: Process, spied: Sequence[SpiedThread]) -> None:
    """Give the threads their stacks and names, and the process what those show it to be."""
    process.joined |= has_joined(process)  # by its threads' own names, which are replaced below
    by_tid = {thread.tid: thread for thread in process.threads}
    for told, tid in zip(spied, _tids(process, spied), strict=True):
        thread = by_tid.setdefault(tid, Thread(tid))
        thread.ident, thread.stack = told.thread_id, told.stack
        if tid != process.pid:  # the kernel's name for a main thread tells what the process is for
            thread.name = told.name or thread.name
    for thread in by_tid.values():
        thread.native = bool(spied) and thread.ident is None and thread.tid != process.pid
    process.threads = tuple(by_tid.values())
    process.joined |= has_joined(process)
    process.multiprocessing |= bool(process.main and is_multiprocessing(process.main.stack))


def _tids(process: Process, spied: Sequence[SpiedThread]) -> Iterator[int]:
    """One that we cannot match gets a negative id, and stays in an unknown state that no proof can get past."""
    known, made_up = {thread.tid for thread in process.threads}, count(-1, -1)
    view = procfs.KernelView(process)
    if any(told.os_thread_id not in known for told in spied):
        view.stack_pointers = _stack_pointers(process)
    for told in spied:
        tid = told.os_thread_id if told.os_thread_id in known else answers.owner_of_stack(told.thread_id, view, known)
        is_main = told.name == "MainThread" or len(spied) == 1
        yield tid or (process.pid if is_main else next(made_up))


def _stack_pointers(process: Process) -> dict[int, int]:
    texts = {each.tid: procfs.read(f"/proc/{process.pid}/task/{each.tid}/syscall") or "" for each in process.threads}
    return {tid: pointer for tid, text in texts.items() if (pointer := syscalls.stack_pointer(text))}


def adopt_from_forkservers(processes: Sequence[Process]) -> None:
    """Make each process that a fork server started a child of the one that asked for it."""
    servers = {process.pid: process.parent for process in processes if _is_forkserver(process)}
    for process in processes:
        if process.parent in servers:
            process.parent = servers[process.parent]


def _is_forkserver(process: Process) -> bool:
    stack = process.main.stack if process.main else ()
    return not process.multiprocessing and FORK_SERVER.on(stack[:2]) is not None
