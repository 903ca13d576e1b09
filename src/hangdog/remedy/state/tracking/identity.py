"""Names a training, alike on all its ranks, and counts the trainings that a rank begins."""

from __future__ import annotations

import hashlib
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ....probe import lifecycle, page
from ..store import records, states
from ..tensors import replicas

_discovered: list[str] = []  # the tokens of such trainings in this process
os.register_at_fork(after_in_child=_discovered.clear)


class TrainingIdentity(NamedTuple):
    """Says which training this process is in, and its rank and world size there."""

    number: int  # the same in each of its attempts (see `load.recognition`), or `states.DISCOVERED`
    token: str  # names the folders of its saves; the same on all ranks, and in no other attempt
    rank: int
    world: int

    def announce(self) -> None:
        """Tell the supervisor that this process can save its part of this training."""
        page.note(training=self._asdict())


def states_folder() -> Path:
    """Return the folder in which `--resume` keeps this run's states."""
    return Path(os.environ[states.VARIABLE])


def of_discovered(is_new: bool = False) -> TrainingIdentity:
    """Return this rank's identity in the training whose objects hangdog finds by itself, or else in a new such one."""
    if is_new or not _discovered:
        try:
            token = agreed(f"discovered-{len(_discovered)}", os.urandom(6).hex())
        except RuntimeError:  # The MPI backend has no store. One replica is enough, so each node can save on its own.
            place = f"{os.uname().nodename}:{lifecycle._folder}:{len(_discovered)}"
            token = hashlib.sha256(place.encode()).hexdigest()[:12]
        _discovered.append(token)
    return TrainingIdentity(states.DISCOVERED, _discovered[-1], *replicas.rank_and_world())


def next_ordinal() -> int:
    """Register that this rank begins another training loop, and return how many it has begun before in this attempt."""
    rank, world = replicas.rank_and_world()
    if world == 1 and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise NotImplementedError("it must be called after `init_process_group`")
    ordinal = _count_training(rank, states_folder())
    if states.CROWDED in states.names(states_folder()):
        raise NotImplementedError("several trainings run side by side here; give each a `hangdog run` of its own")
    return ordinal


def trainings_begun() -> int:
    """Return how many training loops this rank has begun, in any process, since the job last started."""
    # The process group may not have been made yet.
    rank = replicas.rank_and_world()[0] or os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0
    return next(number for number in itertools.count() if not _claim(rank, number).is_symlink())


def _claim(rank: object, number: int) -> Path:
    return Path(lifecycle._folder, f"training-{launchers_round()}-{rank}-{number}")


def launchers_round() -> str:
    """Return a name that changes when torchrun restarts this node's ranks. It counts no restart for a new node."""
    return "-".join(os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "GROUP_WORLD_SIZE"))


def _count_training(rank: int, root: Path) -> int:
    for number in itertools.count():
        try:
            _claim(rank, number).symlink_to(f"/proc/{os.getpid()}")
            break
        except FileExistsError:
            if (other := _claim(rank, number)).exists() and other.resolve().name != str(os.getpid()):
                root.mkdir(0o700, exist_ok=True)
                (root / states.CROWDED).touch()
    return number


def agreed(topic: str, proposal: str) -> str:
    """Return the value that the first rank proposed for this topic, without waiting for any other rank."""
    if replicas.rank_and_world()[1] == 1:
        return proposal
    return str(world_store().compare_set(store_key(topic), "", proposal).decode())


def world_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def store_key(topic: str) -> str:
    """Return our key for a topic in this attempt, since torchrun's store outlives its restarts."""
    is_elastic = (run := records.this_run()) and run.is_elastic  # Its nodes may each have counted other restarts.
    return f"hangdog/{os.environ.get('GROUP_WORLD_SIZE') if is_elastic else launchers_round()}/{topic}"
