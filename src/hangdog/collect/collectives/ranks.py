"""Gives a rank to processes that have not joined a group, from their launcher's variables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...libraries.launchers import only_passes_rank_on
from ...model.processes import Process
from ...probe import wire

Claim = tuple[int, int | None]  # rank and world size


def assign_ranks(processes: Mapping[int, Process], variables: Mapping[int, Mapping[str, int]]) -> None:
    """Set each process's rank, and the restarts that its launcher has left, from its launcher's variables.

    Workers inherit RANK, and a launcher may have one of its own, so only one process in each line of descent gets it.
    """
    for pid in processes.keys() & variables.keys():
        allowed, used = (variables[pid].get(name, 0) for name in wire.RESTART_VARIABLES)
        processes[pid].restarts_left = allowed - used
    claims = {pid: claim for pid, process in processes.items() if (claim := _claim(process, variables.get(pid, {})))}
    launchers = _launchers(processes, claims)
    among = _ranks_by_parent(processes, claims)
    for pid, claim in claims.items():
        process = processes[pid]
        above = _ancestors(process, processes)
        inherited = any(processes[each].joined or (each in claims and each not in launchers) for each in above)
        may_be_a_worker = (process.fork or process.multiprocessing) and len(among[process.parent]) < 2
        if process.joined or not (pid in launchers or inherited or may_be_a_worker):
            process.rank, process.world_size = claim
    _number_spawned(processes, variables)


def _ranks_by_parent(processes: Mapping[int, Process], claims: Mapping[int, Claim]) -> dict[int | None, set[int]]:
    """Return the ranks that each process's children have or claim. Workers all inherit the same one."""
    found = defaultdict(set)
    for pid, process in processes.items():
        if (rank := claims[pid][0] if pid in claims else process.rank) is not None:
            found[process.parent].add(rank)
    return found


def _number_spawned(processes: Mapping[int, Process], variables: Mapping[int, Mapping[str, int]]) -> None:
    """Give a rank to each process of an `mp.spawn` that has not joined, counting from a sibling that has."""
    indices = {pid: told[wire.SPAWN_INDEX] for pid, told in variables.items() if wire.SPAWN_INDEX in told}
    spawned = [(process, indices[pid]) for pid, process in processes.items() if pid in indices]
    firsts = {(each.parent, each.origin): (each, index) for each, index in spawned if each.joined and not each.exit}
    taken = {each.rank for each in processes.values()}
    for process, index in spawned:
        sibling, its_index = firsts.get((process.parent, process.origin), (None, 0))
        if process.rank is None and sibling and sibling.rank is not None:
            rank = sibling.rank - its_index + index
            if rank not in taken and 0 <= rank < (sibling.world_size or 0):
                process.rank, process.world_size = rank, sibling.world_size


def _claim(process: Process, variables: Mapping[str, int]) -> Claim | None:
    """Return the (rank, world size) in a process's environment, or None if it already has a rank or is a wrapper."""
    if process.rank is not None or only_passes_rank_on(process.name.partition(" ")[0]):
        return None
    return next(
        ((variables[rank], variables.get(size)) for rank, size in wire.RANK_VARIABLES if rank in variables), None
    )


def _launchers(processes: Mapping[int, Process], claims: Mapping[int, Claim]) -> set[int]:
    """Return the pids of the launchers: the ancestors of a process that has joined a group or has another rank."""
    return {
        ancestor
        for pid, process in processes.items()
        for ancestor in _ancestors(process, processes)
        if process.joined or (pid in claims and claims.get(ancestor) != claims[pid])
    }


def _ancestors(process: Process, processes: Mapping[int, Process]) -> Iterator[int]:
    """Yield the pids of a process's ancestors within the job, nearest first."""
    seen = {process.pid}
    while process.parent is not None and process.parent in processes and process.parent not in seen:
        process = processes[process.parent]
        seen.add(process.pid)
        yield process.pid
