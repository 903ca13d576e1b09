"""Names trainers and source lines in warnings."""

from collections.abc import Sequence

from ..libraries import users
from ..model.base import Stack
from ..model.health import Trainer
from ..model.ranks import name_ranks


def name(trainers: Sequence[Trainer]) -> str:
    ranks = [trainer.rank for trainer in trainers if trainer.rank is not None]
    return name_ranks(ranks) if ranks else f"process {trainers[0].pid}"


def at(stack: Stack) -> str:
    """Return ` at train.py:12` for the stack's innermost frame of user code, or an empty string."""
    return next((f" at {frame.file.rpartition('/')[2]}:{frame.line}" for frame in users(stack)), "")
