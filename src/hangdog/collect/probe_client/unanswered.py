"""Reads the stacks of a process whose probe cannot answer, as when one of its threads holds the GIL.

py-spy reads them from the process's memory while it runs, so they can be torn. They say where a process is, and never
support a proof: the process stays marked as one that did not answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from ...deadline import each_within
from ...model.processes import Process
from ...model.threads import Thread
from .. import pyspy
from ..kernel import procfs, syscalls
from . import answers
from .probes import Probes

MOST_READ = 16  # processes in one look


def add_stacks(processes: Iterable[Process], probes: Probes) -> list[str]:
    """Use py-spy to fill in the stacks of processes whose probe did not reply. Return messages on what is missing."""
    probed = (each for each in processes if each.pid in probes.pages and probes.pages[each.pid].is_attended)
    wanted = {each.pid: each for each in probed if each.probe != "answered" and not each.exit}
    ranks_first = sorted(wanted, key=lambda pid: wanted[pid].rank is None)
    dumps = each_within(pyspy.DUMP_S, _dump, ranks_first[:MOST_READ])
    gaps = [
        f"Process {pid} has a low limit on its address space (RLIMIT_AS), so only its stacks were read."
        for pid in wanted
        if probes.pages[pid].must_not_be_asked
    ]
    failures = []
    for pid in ranks_first:
        dump = dumps.get(pid, "there was no time for it")
        if isinstance(dump, str):
            failures.append(f"The stacks of process {pid} could not be read from its memory either: {dump}.")
        else:
            merge_stacks(wanted[pid], dump)
    return gaps[:1] + failures[:1]


def _dump(pid: int) -> list[pyspy.SpiedThread] | str:
    """Return a process's Python threads, or the reason why they could not be read."""
    try:
        return pyspy.dump(pid)
    except pyspy.Unreadable as error:
        return error.brief


def merge_stacks(process: Process, spied: Sequence[pyspy.SpiedThread]) -> None:
    """Copy the stacks and thread names that py-spy read into the matching threads of `process`."""
    by_tid = {thread.tid: thread for thread in process.threads}
    for told, tid in zip(spied, _tids(process, spied), strict=True):
        thread = by_tid.setdefault(tid, Thread(tid))
        thread.ident, thread.stack, thread.holds_gil = told.thread_id, told.stack, told.owns_gil
        if tid != process.pid:  # the kernel's name for a main thread tells what the process is for
            thread.name = told.name or thread.name
    for thread in by_tid.values():
        thread.native = bool(spied) and thread.ident is None and thread.tid != process.pid
    process.threads = tuple(by_tid.values())


def _tids(process: Process, spied: Sequence[pyspy.SpiedThread]) -> Iterator[int]:
    """Yield the kernel's id for each thread. One that we cannot match gets a negative id, and an unknown state."""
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
