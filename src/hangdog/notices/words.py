"""Names trainers and source lines in notices."""

from collections.abc import Sequence

from ..libraries import users
from ..model.base import Stack
from ..model.health import Trainer
from ..model.ranks import name_ranks
from ..model.report import Location

MOST_LOCATIONS = 3


def ranks_of(trainers: Sequence[Trainer]) -> list[int]:
    return sorted(trainer.rank for trainer in trainers if trainer.rank is not None)


def name(trainers: Sequence[Trainer]) -> str:
    ranks = ranks_of(trainers)
    return name_ranks(ranks) if ranks else f"process {trainers[0].pid}"


def locate(stack: Stack) -> list[Location]:
    """Return the innermost frames of the job's own code. Their text is added when the notice is told."""
    return [Location(frame.file, frame.line, frame.function) for frame in users(stack)[:MOST_LOCATIONS]]


def quoted(names: Sequence[str]) -> str:
    """Return the first few names of weights, for a sentence."""
    shown = ", ".join(f"`{each}`" for each in names[:MOST_LOCATIONS])
    return f"{shown} and others" if len(names) > MOST_LOCATIONS else shown


def at(stack: Stack) -> str:
    """Return ` at train.py:12` for the stack's innermost frame of user code, or an empty string."""
    return next((f" at {frame.file.rpartition('/')[2]}:{frame.line}" for frame in users(stack)), "")
