"""Saves, restores and moves a worker's random streams: the global ones, and the generators that its dataset owns."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ...probe.objects import is_a


def states(owned: list[Any]) -> list[Any]:
    return [_state(generator) for generator in _with_global(owned)]


def restore(owned: list[Any], saved: list[Any]) -> None:
    for generator, state in zip(_with_global(owned), saved):
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        elif is_a(generator, "numpy.random", "Generator"):
            generator.bit_generator.state = state
        elif state is not None:
            (getattr(generator, "setstate", None) or generator.set_state)(state)


def reseed(owned: list[Any], salt: int) -> None:
    """Give each random generator a new seed that depends on its state, so that those which differ go on differing."""
    for generator in _with_global(owned):
        seed = random.Random(f"{salt} {_state(generator)}").getrandbits(32)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif is_a(generator, "numpy.random", "Generator"):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif generator is not None:
            generator.seed(seed)


def _with_global(owned: list[Any]) -> list[Any]:
    return [random, torch.default_generator, sys.modules.get("numpy.random"), *owned]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if is_a(generator, "numpy.random", "Generator"):
        return generator.bit_generator.state
    return generator and (getattr(generator, "getstate", None) or generator.get_state)()
