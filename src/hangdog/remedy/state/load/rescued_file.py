"""Loads the plain file that HANGDOG_RESUME_FROM names into the objects that were given to `hangdog.resume()`."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ....probe import page
from ...notices import say
from ..components.discovery import TrainedModules
from ..components.kinds import GradScaler
from ..errors import CannotResume, CannotSave
from ..store import exports, records
from ..tensors import samples
from ..tracking import identity, steps
from . import recognition


def recognise(objects: dict[str, Any]) -> None:
    """Begin a training that has called `hangdog.resume()` and cannot be tracked, so that its file is known as its."""
    if records.this_run():
        training = identity.of_discovered(is_new=True)
        optimizers = [thing for thing in objects.values() if isinstance(thing, torch.optim.Optimizer)]
        recognition.of_discovered(training.token, optimizers, is_called=True)
        if "training" in page.notes:
            training.announce()


def load(objects: dict[str, Any]) -> int:
    """Load the file that HANGDOG_RESUME_FROM names, unless it is another training's, and return its step or else 0."""
    if not (path := os.environ.get(exports.VARIABLE)) or (recognition.latest and not recognition.latest.has_export):
        return 0
    state = torch.load(path, weights_only=True)
    try:
        loaded = _load(state, list(objects.values()))
    except (CannotSave, RuntimeError, ValueError) as error:
        raise CannotResume(f"{path} does not fit the objects given to hangdog.resume(): {error}") from None
    if left := [f"`{name}`" for name, thing in objects.items() if id(thing) not in map(id, loaded)]:
        say(f"{path} holds nothing for {', '.join(left)}. For an exact resume, use --resume", is_routine=True)
    return int(state["step"])


def _load(state: dict[str, Any], things: list[Any]) -> list[Any]:
    """Load a checkpoint dict into these models, optimizers, schedulers and scalers, and return those it covered."""
    made = {id(optimizer): index for index, optimizer in enumerate(list(steps.records))}  # The file has this order.
    optimizers = [thing for thing in things if isinstance(thing, torch.optim.Optimizer)]
    optimizers.sort(key=lambda optimizer: made.get(id(optimizer), 0))
    if not optimizers or not any(isinstance(thing, torch.nn.Module) for thing in things):
        raise ValueError("it needs both the model and the optimizer")
    trained = list({id(p): p for optimizer in optimizers for p in samples.parameters(optimizer)}.values())
    inner = [module for thing in things if isinstance(thing, torch.nn.Module) for module in thing.modules()]
    modules = TrainedModules(inner, trained, world=1)
    schedulers = [thing for thing in things if isinstance(thing, (LRScheduler, ReduceLROnPlateau))]
    followed = [each for optimizer in optimizers for each in steps.schedulers(optimizer)]
    schedulers = [each for each in followed if each in schedulers] or schedulers
    scalers = [thing for thing in things if isinstance(thing, GradScaler) and thing._enabled]
    given = {"model": modules.found, "optimizer": optimizers, "scheduler": schedulers, "scaler": scalers}
    saved = {kind: state.get(f"{kind}s", [state[kind]] if kind in state else []) for kind in given}
    # The file also has an optimizer that works inside another, which the job does not load itself.
    if len(modules.found) != len(saved["model"]) or len(optimizers) > len(saved["optimizer"]):
        raise ValueError(f"it holds {len(saved['model'])} models and {len(saved['optimizer'])} optimizers")
    if len(modules.loose) != len(state.get("parameters", ())):
        raise ValueError("some of the weights that the optimizer trains are in none of the modules")
    pairs = [pair for kind in given for pair in zip(given[kind], saved[kind])]
    for thing, its_state in pairs:
        thing.load_state_dict(its_state)
    for weight, value in zip(modules.loose, state.get("parameters", ())):
        weight.data.copy_(value)
    return [thing for thing, _ in pairs] + modules.holders
