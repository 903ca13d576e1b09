"""Works out ranks without a probe, where the launcher did not put them in the environment."""

import contextlib
from collections.abc import Sequence
from itertools import count

from ...libraries import c10d, is_users, launchers, torch_core
from ...model.processes import Process
from .. import pyspy
from ..kernel import procfs

Claim = tuple[int | None, int | None]  # rank and world size


def has_joined(process: Process) -> bool:
    """Return whether a process is in a process group, or joining one. A forked worker has no group's threads."""
    main = process.main
    joining = main and main.stack and any(frame.function == c10d.INIT for frame in main.stack)
    return bool(joining) or any(c10d.GROUP_THREADS.match(thread.name) for thread in process.threads)


def claim(pid: int) -> Claim:
    """Return the (rank, world size) that a process's variables suggest, with None for one that is not found.

    They come from the arguments of init_process_group, the job's own `rank`, or the number that mp.spawn gave it.
    """
    frames = []
    with contextlib.suppress(pyspy.Unreadable):
        frames = pyspy.rank_variables(pid)
    told = [values for frame, values in frames if frame.function == c10d.INIT]
    told += [values for frame, values in reversed(frames) if is_users(frame.file)]
    ranks = [values[name] for name in launchers.RANK_NAMES for values in told if name in values]
    spawned = (values for frame, values in frames if torch_core.starts_rank(frame))
    ranks += [values[torch_core.RANK_ARGUMENT] for values in spawned if torch_core.RANK_ARGUMENT in values]
    variables = procfs.environment(pid)
    ranks += [int(variables[name]) for name in launchers.RANK_HINTS if variables.get(name, "").isdecimal()]
    sizes = [values[name] for name in launchers.WORLD_SIZE_NAMES for values in told if name in values]
    return next(iter(ranks), None), next(iter(sizes), None)


def assign(processes: Sequence[Process], claims: dict[int, Claim]) -> bool:
    """Set each process's rank from `claims` (pid: rank, world size), and give unused ranks to the rest of them.

    Their dead siblings get one too. Return False if more than one was left over, so that ranks were guessed.
    """
    for process in processes:
        if process.probe == "absent" and process.multiprocessing and not process.joined:
            process.rank = process.world_size = None  # an orphaned worker, with its parent's environment
    refused = _grant_claims(processes, claims)
    unnamed = sorted(refused + _dead_siblings(processes), key=lambda process: process.pid)
    used = {process.rank for process in processes}
    for process, rank in zip(unnamed, (number for number in count() if number not in used), strict=False):
        process.rank = rank
    return len(unnamed) <= 1


def _grant_claims(processes: Sequence[Process], claims: dict[int, Claim]) -> list[Process]:
    """Give each pid in `claims` the rank listed for it, unless that is taken or disputed. Return those left without."""
    claimants = [process for process in processes if process.pid in claims]
    taken = {process.rank for process in processes if process.pid not in claims}
    claimed = [claims[process.pid][0] for process in claimants]
    world_size = max((size for _, size in claims.values() if size), default=None)
    for process, rank in zip(claimants, claimed, strict=True):
        process.rank = None if rank in taken or claimed.count(rank) > 1 else rank
        process.world_size = world_size
    return [process for process in claimants if process.rank is None]


def _dead_siblings(processes: Sequence[Process]) -> list[Process]:
    """Return the processes without a rank that have ended, and were started by a launcher of ranks."""
    ranked = [process for process in processes if process.joined or process.rank is not None]
    launchers = {process.parent for process in ranked} - {process.pid for process in ranked}
    return [process for process in processes if process.exit and process.rank is None and process.parent in launchers]
