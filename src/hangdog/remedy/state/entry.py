"""`hangdog.resume()`: makes a session of the objects that a loop hands over."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...probe import hooks, server
from ...probe.objects import is_a
from .. import say
from . import tracked
from .components import data_position, kinds
from .frameworks import deepspeed
from .load import saved_state
from .save import writer
from .save.discovery import unwrap
from .store import states
from .tensors import replicas, samples

_Scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def install() -> None:
    from .frameworks import lightning, transformers

    for module in (replicas, data_position, tracked, lightning, transformers):
        hooks.quietly(module.install)
    server.handlers["save"] = lambda request: writer.answer(tracked.current, request)


def resume(objects: dict[str, Any]) -> int:
    objects = {name: thing for name, thing in objects.items() if thing is not None}
    prepared = prepare(lambda: parts_of(objects))
    if not prepared:
        return _load_rescued(objects)
    training, found, saved = prepared
    followed = [part for part in found if isinstance(part, data_position.Place)]
    begun = tracked.Session(training, found, has_loader=bool(followed))
    begun.is_hand_written = True
    if followed:
        max(followed, key=lambda place: place.name == "loader").steps = begun
    own_step = None if saved else _load_rescued(objects) or None
    return begun.start(saved, own_step)


def prepare(
    make_parts: Callable[[], list[kinds.Part]],
) -> tuple[saved_state.Training, list[kinds.Part], saved_state.Saved | None] | None:
    """None where nothing is to be saved, or nothing can be."""
    if not os.environ.get(states.VARIABLE):
        return None
    tracked.close()
    try:
        training, found = saved_state.next_training(), make_parts()
    except NotImplementedError as error:
        say(f"--resume cannot follow this training: {error}")
        return None
    return training, found, saved_state.newest(training)


def parts_of(objects: dict[str, Any]) -> list[kinds.Part]:
    things = {name: _unwrapped(thing) for name, thing in _flattened(objects)}
    engines = {name: thing for name, thing in things.items() if deepspeed.is_engine(thing)}
    found = [part for name, engine in engines.items() for part in deepspeed.parts_of(name, engine)]
    things = {name: thing for name, thing in things.items() if not deepspeed.is_within(thing, engines.values())}
    optimizers = [thing for thing in things.values() if isinstance(thing, torch.optim.Optimizer)]
    if not (optimizers or engines):
        raise TypeError("hangdog.resume() needs the optimizer, by whose steps it counts")
    trained = [weight for each in optimizers for weight in samples.parameters(each)]
    return found + [_part_of(name, thing, trained) for name, thing in things.items()]


def _flattened(objects: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, thing in objects.items():
        if isinstance(thing, (list, tuple)) and name != "loader":
            yield from ((f"{name}{place or ''}", each) for place, each in enumerate(thing))
        else:
            yield name, thing


def _unwrapped(thing: Any) -> Any:
    if is_a(thing, "accelerate.optimizer", "AcceleratedOptimizer"):
        return _unwrapped(thing.optimizer)
    return thing.scheduler if is_a(thing, "accelerate.scheduler", "AcceleratedScheduler") else thing


def _part_of(name: str, thing: Any, trained: list[Any]) -> kinds.Part:
    if isinstance(thing, kinds.Part):
        return thing
    if isinstance(thing, torch.nn.Module):
        return kinds.Weights(name, thing, set(map(id, trained)))
    if isinstance(thing, torch.utils.data.DataLoader) or name == "loader":
        if not callable(getattr(type(thing), "__iter__", None)) or type(thing).__module__ == "builtins":
            raise TypeError(f"hangdog.resume() cannot follow a {type(thing).__name__} as its loader: pass a DataLoader")
        return data_position.Place(name, thing)
    by_type = {torch.optim.Optimizer: kinds.Optimizer, _Scaler: kinds.Scaler, torch.Generator: kinds.Generator}
    for kind, part in by_type.items():
        if isinstance(thing, kind):
            return part(name, thing)
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise TypeError(f"hangdog.resume() cannot save `{name}`: a {type(thing).__name__} has no state dict")
    return kinds.Stateful(name, thing, trained)


def _load_rescued(objects: dict[str, Any]) -> int:
    """Load the single file of `--rescue`, if there is one. It has no generators and no place in the data."""
    if not (path := os.environ.get("HANGDOG_RESUME_FROM")):
        return 0
    state = torch.load(path, weights_only=True)
    for name in ("model", "optimizer", "scheduler", "scaler"):
        if name in objects and name in state:
            is_model = isinstance(objects[name], torch.nn.Module)
            (unwrap(objects[name]) if is_model else objects[name]).load_state_dict(state[name])
    return int(state["step"])
