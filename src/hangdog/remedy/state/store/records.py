"""Keeps a record of each training that has begun in a run folder, by which its states are told from another's.

A training gets a record each time that it begins, named by the token that also names the states which it then saves.
Only one process writes a record, so jobs that share the folder never change each other's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from . import shards, states

VARIABLE = "HANGDOG_RUN"

Facts = dict[str, list[str]]  # by a name for the user, the fact's grade and a digest of its value

_RECORD = re.compile(r"hangdog-training-[0-9a-f]{12}\.json")
_LOCK = "hangdog-run-"


class RunIdentity(NamedTuple):
    """Says which `hangdog run` a process is under. The supervisor passes it in a variable, as JSON."""

    root: str  # the folder of the states
    name: str = ""  # the same on all nodes
    job: str = ""  # the scheduler's, which outlasts a requeue, or else one of this run's own
    is_shared: bool = False  # the folder came from HANGDOG_DIR, which other jobs may have too
    is_elastic: bool = False  # its number of ranks may change


def this_run() -> RunIdentity | None:
    """Return the run that this process is under, or None if it saves no states."""
    if text := os.environ.get(VARIABLE):
        return RunIdentity(*json.loads(text))
    return RunIdentity(root) if (root := os.environ.get(states.VARIABLE)) else None


@dataclasses.dataclass
class TrainingRecord:
    """Describes one training as it was when it began in one attempt."""

    token: str
    number: int  # the same each time that this training begins
    facts: Facts
    is_discovered: bool = False  # the job has handed over no objects
    run: str = ""
    job: str = ""
    attempt: str = ""
    time: float = 0.0
    has_stepped: bool = False
    has_finished: bool = False  # it ran to its end, and its process began another
    checkpoint: int = 0  # the step at which this job first saved its weights itself
    weights: list[int] = dataclasses.field(default_factory=list)  # digests of a few at step 0, once it has done so
    replaces: list[str] = dataclasses.field(default_factory=list)  # the token of its last attempt in this run

    def write(self, root: Path) -> None:
        root.mkdir(0o700, exist_ok=True)
        states.write_json(_path(root, self.token), dataclasses.asdict(self))


def _path(root: Path, token: str) -> Path:
    return root / f"hangdog-training-{token}.json"


def read_all(root: Path) -> list[TrainingRecord]:
    """Return the records in a folder of states, oldest first. One that cannot be read is left out."""
    found, known = [], {field.name for field in dataclasses.fields(TrainingRecord)}
    for name in filter(_RECORD.fullmatch, states.names(root)):
        with contextlib.suppress(shards.DamagedState, TypeError, AttributeError):
            found.append(TrainingRecord(**{k: v for k, v in states.read_json(root / name).items() if k in known}))
    return sorted(found, key=lambda record: record.time)


def token_of(state: Path) -> str:
    return state.name.partition(".")[0]


def is_replaced(root: Path, token: str) -> bool:
    """Return whether a later attempt of a training has begun, so that a node which was lost must add no state."""
    return any(token in each.replaces for each in read_all(root))


def lock(run: RunIdentity) -> int:
    """Show to other jobs that this run is alive, for as long as the descriptor that is returned stays open."""
    Path(run.root).mkdir(0o700, exist_ok=True)
    descriptor = os.open(Path(run.root, _LOCK + run.name), os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def is_alive(root: Path, run: str) -> bool:
    """Return whether the run of this name is known to be alive."""
    try:
        with open(root / (_LOCK + run), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def tidy(root: Path, run: str, has_finished: bool) -> None:
    """Remove the lock of a run that has ended, and the records that no state needs. Remove `root` if that is all."""
    (root / (_LOCK + run)).unlink(missing_ok=True)
    found, tokens = read_all(root), {token_of(folder) for folder in states.folders(root)}
    saved = {each.number for each in found if each.token in tokens or states.checkpoint_notes(root, each.number)}
    attempts = {each.attempt for each in found if each.number in saved}  # The rest of a sweep tells its trials apart.
    for each in found:
        is_over = has_finished or not each.checkpoint if each.run == run else has_finished
        if is_over and each.attempt not in attempts and not is_alive(root, each.run):
            _path(root, each.token).unlink(missing_ok=True)
            (root / (_LOCK + each.run)).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        root.rmdir()
