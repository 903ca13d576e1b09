"""Saves and restores the global random generators of Python, NumPy and torch, without waiting for a GPU."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ..tensors.packing import bytes_of, tensor_of

KEY = ""  # their key in a capture, which no component can have

devices: list[Any] = []  # the GPUs that the job uses, in an order that another attempt shares


def capture() -> dict[str, Any]:
    found = {"python": random.getstate(), "torch": bytes_of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state()
        found["numpy"] = (state[0], state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else state
    if devices:
        found["cuda"] = [bytes_of(torch.cuda.get_rng_state(device)) for device in devices]
    return found


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(tensor_of(states["torch"]))
    if state := states.get("numpy"):
        numpy = __import__("numpy.random")
        is_legacy = isinstance(state, tuple)
        numpy.random.set_state((state[0], numpy.frombuffer(state[1], "uint32"), *state[2:]) if is_legacy else state)
    for device, state in zip(devices, states.get("cuda", ())):
        torch.cuda.set_rng_state(tensor_of(state), device)


def are_as(states: dict[str, Any]) -> bool:
    """Return whether no random number has been drawn since `capture` returned these states."""
    return repr(capture()) == repr(states)
