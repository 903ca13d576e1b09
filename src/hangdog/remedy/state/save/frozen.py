"""Tells which weights have not changed since the training began, as a frozen base model does not.

The next attempt most likely has them already, so they are written last. A sample is enough to guess that: the state
keeps a checksum of all their bytes, and nothing is loaded from it on trust.
"""

from __future__ import annotations

from typing import Any

from ..tensors import samples, shard_items, wrappers
from ..tracking import weight_checks

LEAST_BYTES = 64 << 20  # Less than this is written at once, with the rest.


class FrozenWeights:
    """Keeps a sample of each weight that takes no gradient, from before any state is loaded into it."""

    def __init__(self, weights: list[Any]) -> None:
        frozen = {id(each): each for each in weights if not each.requires_grad and _can_sample(each)}
        self.weights = list(frozen.values()) if sum(map(shard_items.size_of, frozen.values())) >= LEAST_BYTES else []
        self._at_start = [(each._version, samples.take(wrappers.leaves(each))) for each in self.weights]

    def unchanged(self) -> list[Any]:
        """Return those that seem to be as they were at the start. This reads the device."""
        return [
            weight
            for weight, (version, taken) in zip(self.weights, self._at_start)
            if weight._version == version
            and list(map(weight_checks.sample_now, wrappers.leaves(weight)))
            == list(map(weight_checks.sample_bytes, taken))
        ]


def _can_sample(weight: Any) -> bool:
    return all(map(samples.can_sample, wrappers.leaves(weight)))
