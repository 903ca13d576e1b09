"""Defines what each rank reports while the job moves, for the notices that compare the ranks of all nodes."""

from msgspec import field

from .base import Record
from .pace import Pace
from .training import Training


class RankSample(Record):
    """The latest facts about one trainer. It replaces the sample before it, and so carries its own history."""

    node: str
    pid: int
    rank: int | None = None
    world_size: int | None = None
    steps: int = 0  # from the start of training, where that is known
    resumed_at: int = 0
    pace: Pace | None = None
    training: Training = field(default_factory=Training)


class NodeSamples(Record):
    attempt: int = 0
    ranks: tuple[RankSample, ...] = ()
    is_last: bool = False  # the node's part of the job has ended
