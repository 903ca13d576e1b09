"""Chooses, by its type, the component that saves each object which a job hands over."""

from __future__ import annotations

from typing import Any

import torch

from ..tensors import samples
from . import kinds, values
from .data_position import DataPosition


def components_of(objects: dict[str, Any], claimed: list[kinds.Component]) -> list[kinds.Component]:
    """Return `claimed` plus a saver, chosen by type, for each named object, such as a model or an optimizer."""
    optimizers = [thing for thing in objects.values() if isinstance(thing, torch.optim.Optimizer)]
    if not (optimizers or claimed):
        raise TypeError("hangdog.resume() needs the optimizer, by whose steps it counts")
    trained = [weight for each in optimizers for weight in samples.parameters(each)]
    return claimed + [component_of(name, thing, trained) for name, thing in objects.items()]


def is_plain(name: str, thing: Any) -> bool:
    """Return whether an object that a loop has handed over needs no component, since it is saved as a variable."""
    is_loader = name == "loader" and hasattr(type(thing), "__iter__") and type(thing).__module__ != "builtins"
    is_known = isinstance(thing, torch.Generator) or hasattr(thing, "state_dict") or is_loader
    return not is_known and values.is_read(type(thing))


def component_of(name: str, thing: Any, trained: list[Any]) -> kinds.Component:
    if isinstance(thing, kinds.Component):
        return thing
    if isinstance(thing, torch.nn.Module):
        return kinds.ModuleComponent(name, thing, set(map(id, trained)))
    if isinstance(thing, torch.utils.data.DataLoader) or name == "loader":
        if not callable(getattr(type(thing), "__iter__", None)) or type(thing).__module__ == "builtins":
            raise TypeError(f"hangdog.resume() cannot follow a {type(thing).__name__} as its loader: pass a DataLoader")
        return DataPosition(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        return kinds.OptimizerComponent(name, thing)
    if isinstance(thing, kinds.GradScaler):
        return kinds.ScalerComponent(name, thing)
    if isinstance(thing, torch.Generator):
        return kinds.GeneratorComponent(name, thing)
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise TypeError(f"hangdog.resume() cannot save `{name}`: a {type(thing).__name__} has no state dict")
    return kinds.StateDictComponent(name, thing, trained)
