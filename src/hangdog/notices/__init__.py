"""Tells of trouble that shows while the job still moves. Each kind of notice has a module with a rule named `find`."""

from collections.abc import Callable, Iterator, Sequence

from ..collect.source.reader import SourceReader
from ..model.health import Health
from ..model.notices import Notice
from ..model.samples import RankSample
from . import (
    latent_hang,
    non_finite,
    ranks_diverged,
    running_out,
    slow_rank,
    slowdown,
    too_many_workers,
    uneven_loaders,
    worker_restarts,
)

# These judge one node by itself.
NODE_RULES: tuple[Callable[[Health], Iterator[Notice]], ...] = (
    uneven_loaders.find,
    worker_restarts.find,
    too_many_workers.find,
    running_out.find,
)
# These take the latest sample of each rank of all nodes, in the order of the ranks.
JOB_RULES: tuple[Callable[[Sequence[RankSample], SourceReader], Iterator[Notice]], ...] = (
    ranks_diverged.find,
    non_finite.find,
    latent_hang.find,
    slow_rank.find,
    slowdown.find,
)
