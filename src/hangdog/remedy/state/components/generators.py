"""Saves and restores the random generators of Python, NumPy and torch, without waiting for a GPU."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Collection
from typing import Any

import torch

from ..tensors.packing import bytes_of, tensor_of

KEY = ""  # their key in a capture, which no component can have

devices: list[Any] = []  # the GPUs that the job uses, in an order that another attempt shares
own: dict[str, Any] = {}  # the generator objects that the job has made, by where they were found


def capture() -> dict[str, Any]:
    found: dict[str, Any] = {"python": random.getstate(), "torch": bytes_of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state()
        found["numpy"] = (state[0], state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else state
    if devices:
        found["cuda"] = [bytes_of(torch.cuda.get_rng_state(device)) for device in devices]
    if own:
        found["own"] = {name: state_of(each) for name, each in own.items()}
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
    for name in own.keys() & states.get("own", {}).keys():
        set_state(own[name], states["own"][name])


def _by_name(states: dict[str, Any]) -> dict[str, Any]:
    return {**{name: state for name, state in states.items() if name != "own"}, **states.get("own", {})}


def _digest_of(state: Any) -> int:
    return zlib.crc32(repr(state).encode())


def digests() -> dict[str, int]:
    """Return a checksum of each generator's state, which shows whether the ranks draw the same numbers."""
    return {name: _digest_of(state) for name, state in _by_name(capture()).items()}


def reseeded(states: dict[str, Any], rank: int, alike: Collection[str]) -> dict[str, Any]:
    """Return another rank's states for this one: those that were `alike` as they are, and the rest with new seeds."""
    seeds = {name: _digest_of((rank, state)) for name, state in _by_name(states).items() if name not in alike}
    found = dict(states)
    if "python" in seeds:
        found["python"] = random.Random(seeds["python"]).getstate()
    if "torch" in seeds:
        found["torch"] = _seeded(("cpu", None), seeds["torch"])[1]
    if "numpy" in seeds:
        found["numpy"] = __import__("numpy.random").random.RandomState(seeds["numpy"]).get_state(legacy=False)
    if "cuda" in seeds:
        found["cuda"] = [_seeded(("cuda", None), seeds["cuda"] + n)[1] for n in range(len(states["cuda"]))]
    if "own" in states:
        found["own"] = {n: _seeded(each, seeds[n]) if n in seeds else each for n, each in states["own"].items()}
    return found


def _seeded(like: tuple[str, Any], seed: int) -> tuple[str, Any]:
    """Return the state that a generator of this kind has with this seed."""
    return like[0], state_of(made_for(like, seed))[1]


def is_generator(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> tuple[str, Any]:
    """Return the kind of a generator object, and its state as plain data that can be compared."""
    if isinstance(generator, random.Random):
        return "Random", generator.getstate()
    if isinstance(generator, torch.Generator):
        return str(generator.device), bytes_of(generator.get_state())
    if hasattr(generator, "bit_generator"):
        return "Generator", _without_arrays(generator.bit_generator.state)
    return "RandomState", _without_arrays(generator.get_state(legacy=False))


def _without_arrays(state: Any) -> Any:
    if type(state) is dict:
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def set_state(generator: Any, saved: tuple[str, Any]) -> None:
    kind, state = saved
    if kind == "Random":
        generator.setstate(state)
    elif kind == "Generator":
        generator.bit_generator.state = state
    else:
        generator.set_state(state if kind == "RandomState" else tensor_of(state))


def made_for(saved: tuple[str, Any], seed: int = 0) -> Any:
    """Return a new generator that can take this state."""
    kind, state = saved
    if kind not in ("Generator", "RandomState"):
        return random.Random(seed) if kind == "Random" else torch.Generator(kind).manual_seed(seed)
    numpy = __import__("numpy.random").random
    sources = {each.__name__: each for each in numpy.BitGenerator.__subclasses__()}
    return getattr(numpy, kind)(sources[state["bit_generator"]](seed))
