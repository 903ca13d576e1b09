"""Remembers the part of an optimizer's state that Python changes at once, while the rest waits for the GPU."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import CannotSave


class HostCounters:
    """The numbers in an optimizer's state that are on the host, such as Adam's `step`, as they were before one step."""

    def __init__(self, optimizer: Any, earlier: HostCounters | None) -> None:
        """Read the numbers. They are looked for only if the state has grown since `earlier`."""
        states = [each if isinstance(each, dict) else {} for each in optimizer.state.values()]
        self._sizes: list[int] = list(map(len, states))
        self._places: list[tuple[int, Any]] = (
            earlier._places
            if earlier and earlier._sizes == self._sizes
            else [(n, key) for n, state in enumerate(states) for key, value in state.items() if _is_counter(value)]
        )
        held: Iterator[Any] = (states[n].get(key) for n, key in self._places)
        self._values = [value.item() if _is_host_tensor(value) else value for value in held]
        first = states[0].items() if states else ()
        self._tensors = {key: weakref.ref(each) for key, each in first if isinstance(each, torch.Tensor) and each.dim()}

    def put_back(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Return a copy of the optimizer's state with these numbers, and without what later steps have begun."""
        states = [dict(each) if isinstance(each, dict) else each for each in list(state.values())]
        if any(tensor() is not states[0].get(key) for key, tensor in self._tensors.items()):
            raise CannotSave("its optimizer makes new tensors at each step, and the GPU has not computed the latest")
        for (n, key), value in zip(self._places, self._values):
            states[n][key] = torch.full_like(now, value) if _is_host_tensor(now := states[n][key]) else value
        rows = zip(list(state), states, self._sizes)
        return defaultdict(dict, {weight: each for weight, each, size in rows if size or not isinstance(each, dict)})


def _is_host_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _is_counter(value: Any) -> bool:
    return isinstance(value, (int, float)) or (_is_host_tensor(value) and value.numel() == 1)
