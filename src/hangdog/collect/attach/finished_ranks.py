"""The ranks that finished before we came. Their launcher has reaped them, and would have stopped had they failed."""

import contextlib
from collections.abc import Sequence

from ...libraries import launchers, role_of, torch_core
from ...model.processes import Exit, Process
from .. import pyspy
from ..kernel import procfs


def find(processes: Sequence[Process]) -> tuple[Process, ...]:
    """Return a stand-in `Process`, with a made-up pid, for each rank that exited cleanly and has left /proc."""
    present = {process.rank for process in processes}
    if len(present - {None}) >= max((process.world_size or 0 for process in processes), default=0):
        return ()
    found = []
    for launcher in processes:
        children = [each for each in processes if each.parent == launcher.pid and not _is_a_helper(each)]
        if children and all(each.rank is not None for each in children):
            gone = (rank for rank in _started_by(launcher, children[0]) if rank not in present)
            size = children[0].world_size
            found += [Process(-1 - rank, launcher.node, launcher.pid, "", rank, size, exit=Exit(0)) for rank in gone]
    return tuple(found)


def _is_a_helper(process: Process) -> bool:
    return process.rank is None and process.main is not None and role_of(process, process.main) is not None


def _started_by(launcher: Process, rank: Process) -> range:
    """Return the rank numbers that a launcher started, given one such process. It is empty if any may have failed."""
    stack = launcher.main.stack if launcher.main else ()
    if launchers.is_between_polls(stack):
        variables = procfs.environment(rank.pid)
        with contextlib.suppress(KeyError, ValueError):
            first = (rank.rank or 0) - int(variables[launchers.LOCAL_RANK])
            return range(first, first + int(variables[launchers.LOCAL_SIZE]))
    elif torch_core.awaits_its_ranks(stack):
        with contextlib.suppress(pyspy.Unreadable):
            counts = [values.get(torch_core.RANKS_ARGUMENT) for _, values in pyspy.rank_variables(launcher.pid)]
            if rank.world_size and rank.world_size in counts:  # otherwise some are on other machines
                return range(rank.world_size)
    return range(0)
