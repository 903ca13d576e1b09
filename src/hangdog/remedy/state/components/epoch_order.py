"""Shares out the rest of an epoch among another number of ranks, so that no sample is left out or comes twice.

That is possible where all ranks take turns at one order of the samples, as under `DistributedSampler` and Accelerate.
The samples that are left are moved to the last batches of the pass, and the batches before those count as served.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....probe.objects import is_a


class _Sharing(NamedTuple):
    """Says how a loader's ranks share an epoch."""

    batches: Any  # the BatchSampler
    sampler: Any  # its own
    ranks: int
    rank: int | None  # None if the ranks take turns at whole batches, and else at samples

    @property
    def samples(self) -> int:
        return len(self.sampler if self.rank is None else self.sampler.dataset)

    @property
    def stride(self) -> int:
        return int(self.batches.batch_size * self.ranks)


def _sharing_of(loader: Any) -> _Sharing | None:
    outer: Any = getattr(loader, "batch_sampler", None)
    is_accelerates = is_a(outer, "accelerate.data_loader", "BatchSamplerShard") and not outer.split_batches
    batches: Any = outer.batch_sampler if is_accelerates else outer
    if type(batches) is not torch.utils.data.BatchSampler:
        return None
    sampler: Any = batches.sampler.sharing.sampler if isinstance(batches.sampler, _Rearranged) else batches.sampler
    if is_accelerates:
        return _Sharing(batches, sampler, outer.num_processes, None)
    is_torchs = type(sampler).__iter__ is torch.utils.data.DistributedSampler.__iter__
    return _Sharing(batches, sampler, sampler.num_replicas, sampler.rank) if is_torchs else None


def stride_of(loader: Any) -> int | None:
    """Return how many samples the ranks take for one batch each, or None if they do not share one order."""
    return sharing.stride if (sharing := _sharing_of(loader)) else None


def batches_before(loader: Any, taken: int) -> int:
    """Return how many batches of a pass come before those that hold all samples but the first `taken`."""
    sharing = _sharing_of(loader)
    assert sharing
    left, stride = max(0, sharing.samples - taken), sharing.stride
    return max(0, len(loader) - (left // stride if sharing.batches.drop_last else -(-left // stride)))


def rearrange(loader: Any, taken: int, served: int) -> None:
    """Make the loader's next pass go on with the sample after the first `taken`, once it has `served` batches."""
    if sharing := _sharing_of(loader):
        sharing.batches.sampler = _Rearranged(sharing, taken, served)


class _Rearranged:
    """Stands in for a sampler until its next pass begins."""

    def __init__(self, sharing: _Sharing, taken: int, served: int) -> None:
        self.sharing, self._taken, self._served = sharing, taken, served

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "sharing").sampler, name)

    def __len__(self) -> int:
        return len(self.sharing.sampler)

    def __iter__(self) -> Iterator[Any]:
        sharing = self.sharing
        whole = sharing.batches.sampler = sharing.sampler
        if sharing.rank is not None:
            whole = copy.copy(whole)
            vars(whole).update(num_replicas=1, rank=0, num_samples=sharing.samples, total_size=sharing.samples)
        order = list(whole)
        moved = [*itertools.islice(itertools.cycle(order), self._served * sharing.stride), *order[self._taken :]]
        if sharing.rank is None:
            return iter(moved)
        moved += itertools.islice(itertools.cycle(order), -len(moved) % sharing.ranks)  # as the sampler itself pads
        return iter(moved[sharing.rank :: sharing.ranks])
