"""Puts what py-spy saw of a process's Python threads together with the kernel's view of it."""

from collections.abc import Sequence

from ...libraries.cpython import FORK_SERVER, is_multiprocessing
from ...model.processes import Process
from ..probe_client.unanswered import merge_stacks
from ..pyspy import SpiedThread
from .spied_ranks import has_joined


def add(process: Process, spied: Sequence[SpiedThread]) -> None:
    """Copy py-spy's stacks and thread names into a process, and infer if it is a process group member or a worker."""
    process.joined |= has_joined(process)  # by its threads' own names, which are replaced below
    if spied:
        merge_stacks(process, spied)
    process.joined |= has_joined(process)
    process.multiprocessing |= bool(process.main and is_multiprocessing(process.main.stack))


def adopt_from_forkservers(processes: Sequence[Process]) -> None:
    """Make each process that a fork server started a child of the one that asked for it."""
    servers = {process.pid: process.parent for process in processes if _is_forkserver(process)}
    for process in processes:
        if process.parent in servers:
            process.parent = servers[process.parent]


def _is_forkserver(process: Process) -> bool:
    stack = process.main.stack if process.main else ()
    return not process.multiprocessing and FORK_SERVER.on(stack[:2]) is not None
