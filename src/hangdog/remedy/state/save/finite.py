"""Checks every number that is written, so that a training which has diverged does not replace its last good state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..errors import NotFinite
from ..tensors import samples, shard_items, wrappers
from ..tracking import steps


class FiniteCheck:
    """Refuses NaN in trained weights and optimizer state, and lists the other tensors that hold any.

    Those may hold it by design, as a table of losses that is not full yet does. Infinity is refused only in a trained
    weight, and there -inf is taken for a mask.
    """

    def __init__(self) -> None:
        self.with_nan: list[str] = []
        self._weights: set[object] = set()
        self._optimizer_state: set[object] = set()
        for optimizer in [each for each, record in list(steps.records.items()) if record.steps]:
            state = dict(getattr(optimizer, "state", {}))
            weights = filter(torch.is_tensor, (*samples.parameters(optimizer), *state))
            values = (value for each in state.values() if isinstance(each, dict) for value in list(each.values()))
            self._weights.update(shard_items.memory_of(each) for each in weights if each.requires_grad)
            self._optimizer_state.update(map(shard_items.memory_of, filter(torch.is_tensor, values)))

    def of(self, key: str, tensor: Any) -> Callable[[Any], None]:
        """Return the function that checks the numbers of this tensor, which are given to it in parts on the CPU."""
        return functools.partial(self._check, key, shard_items.memory_of(tensor))

    def scan(self, tensors: Iterable[Any]) -> None:
        """Check quantised tensors now, since torch is to write them, in its own format."""
        for tensor in tensors:
            for leaf in filter(torch.is_floating_point, wrappers.leaves(tensor)):
                for _ in shard_items.chunks_of(leaf, self.of(type(tensor).__name__, tensor)):
                    pass

    def _check(self, key: str, memory: object, numbers: Any) -> None:
        if numbers.is_complex():
            numbers = torch.view_as_real(numbers)
        if numbers.element_size() == 1:  # Few operations take float8.
            numbers = numbers.float()
        if numbers.sum().isfinite():
            return
        has_nan = bool(numbers.isnan().any())
        if memory in self._weights and (has_nan or numbers.isposinf().any()):
            raise NotFinite(f"its weights are not finite, so training has diverged: see `{key}`")
        if has_nan and memory in self._optimizer_state:
            raise NotFinite(f"its optimizer's state is not finite, so training has diverged: see `{key}`")
        if has_nan and key not in self.with_nan:
            self.with_nan.append(key)
