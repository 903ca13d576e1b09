"""Gives a rank to processes that have not joined a group, from their launcher's variables."""

from collections.abc import Iterator, Mapping

from ..libraries.launchers import only_passes_rank_on
from ..model.processes import Process
from ..probe import wire


def assign_ranks(processes: Mapping[int, Process], variables: Mapping[int, Mapping[str, int]]) -> None:
    """Workers inherit RANK, and a launcher may have one of its own, so only one process in each line gets it."""
    claims = {}
    for pid, process in processes.items():
        own = variables.get(pid, {})
        if pid in variables:
            allowed, used = (own.get(name, 0) for name in wire.RESTART_VARIABLES)
            process.restarts_left = allowed - used
        names = next((pair for pair in wire.RANK_VARIABLES if pair[0] in own), None)
        if names and process.rank is None and not only_passes_rank_on(process.name.partition(" ")[0]):
            claims[pid] = (own[names[0]], own.get(names[1]))
    launchers = {
        ancestor
        for pid, process in processes.items()
        for ancestor in _ancestors(process, processes)
        if process.joined or (pid in claims and claims.get(ancestor) != claims[pid])
    }
    for pid, claim in claims.items():
        process = processes[pid]
        above = _ancestors(process, processes)
        inherited = any(processes[each].joined or (each in claims and each not in launchers) for each in above)
        if process.joined or not (pid in launchers or inherited or process.fork or process.multiprocessing):
            process.rank, process.world_size = claim


def _ancestors(process: Process, processes: Mapping[int, Process]) -> Iterator[int]:
    seen = {process.pid}
    while process.parent is not None and process.parent in processes and process.parent not in seen:
        process = processes[process.parent]
        seen.add(process.pid)
        yield process.pid
