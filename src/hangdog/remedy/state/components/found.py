"""Finds among a job's variables the objects of its training that it has not handed over."""

from __future__ import annotations

import collections
import functools
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ....probe import hooks, variables
from ....probe.objects import is_a
from ..tensors import packing, samples
from ..tracking import frames
from . import by_type, generators, kinds, large_values, passes, values

MOST_VALUES, MOST_ITEMS, DEEPEST = 20_000, 64, 6
# Other objects' `state_dict` may gather a model from all ranks. Their plain attributes are saved as variables.
_AVERAGE_OR_SCHEDULE = re.compile(r"EMA|Ema|MovingAverage|Schedul|LR")
_ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")
_LOADER, _OPTIMIZER = torch.utils.data.DataLoader, torch.optim.Optimizer


def job_modules() -> dict[str, dict[str, Any]]:
    """Return the globals of each module of the job's own, by its name."""
    held = {name: vars(each) for name, each in list(sys.modules.items()) if type(each) is types.ModuleType}
    return {name: each for name, each in held.items() if frames.is_jobs_module(each) and name != "__mp_main__"}


def job_variables() -> dict[str, Any]:
    """Return the variables of the job's frames, the innermost first, and then the globals of its modules."""
    stack, named = [frame for frame, _ in frames.of_job()][::-1], dict[str, Any]()
    for held in (*map(variables.of_frame, stack), *(each.f_globals for each in stack), *job_modules().values()):
        for name, value in list(held.items()):
            while named.setdefault(name, value) is not value:
                name += "'"
    return named


def within(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield these values and then, nearest first, the objects that they hold, each once and with its path."""
    due, seen = collections.deque((name, value, 0) for name, value in named.items()), set[int]()
    while due and len(seen) < MOST_VALUES:
        name, value, depth = due.popleft()
        if type(value) not in values.SCALARS and id(value) not in seen:
            seen.add(id(value))
            yield name, value
            parts = hooks.attempt(_parts_of, value) if depth < DEEPEST else None
            due += [(f"{name}.{key}", part, depth + 1) for key, part in parts or ()]


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, (dict, list, tuple)):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return (
            [(key if type(key) in (str, int) else "", each) for key, each in items] if len(value) <= MOST_ITEMS else []
        )
    if issubclass(kind, type) and not frames.is_jobs_class(value):
        return []
    if kind is functools.partial:
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is types.MethodType:
        return [("self", value.__self__)]
    if kind is types.FunctionType:
        is_jobs = frames.is_jobs(value.__code__.co_filename)
        return [*values.parts_of(value).items(), *enumerate(value.__defaults__ or ())] if is_jobs else []
    if issubclass(kind, torch.nn.Module):
        return [*sorted(values.parts_of(value).items()), *value._modules.items()]
    is_data = str(kind.__module__).startswith(("torch.utils.data", "accelerate.", "transformers.data", "lightning"))
    return list(values.parts_of(value).items()) if is_data or values.is_read(kind) or frames.is_jobs_class(kind) else []


def generators_in(named: Mapping[str, Any]) -> dict[str, Any]:
    """Return the random generator objects within these values, such as a dataset's or a collator's, by their path."""
    return {name: value for name, value in within(named) if generators.is_generator(type(value))}


def things_of(handed_over: Mapping[str, Any], unwrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Return by their paths all objects that these or the job's variables hold, without frameworks' wrappers."""
    things: dict[int, tuple[str, Any]] = {}
    for name, each in within({**{f"({name})": each for name, each in handed_over.items()}, **job_variables()}):
        thing = unwrap(each) if hasattr(type(each), "state_dict") else each
        things.setdefault(id(thing), (name, thing))
    return dict(things.values())


def essentials(given: dict[str, Any], things: dict[str, Any]) -> dict[str, Any]:
    """Return the models and optimizers of a job that has not named them. Raise TypeError if that is ambiguous."""
    if any(isinstance(each, _OPTIMIZER) or is_a(each, *_ENGINE) for each in given.values()):
        return {}
    if engines := [each for each in things.values() if is_a(each, *_ENGINE)]:
        return {"model": engines}
    optimizers = {name: each for name, each in things.items() if issubclass(type(each), _OPTIMIZER)}
    trained = [set(map(id, samples.parameters(each))) for each in optimizers.values()]
    weights = set().union(*trained)
    if not trained or len(weights) < sum(map(len, trained)):
        why = f"`{'` and `'.join(optimizers)}` train the same weights" if trained else "it finds none"
        raise TypeError(f"hangdog.resume() needs to be given the optimizer, since {why}")
    models = [each for each in _outermost_modules(things, set()).values() if weights & set(map(id, each.parameters()))]
    has_model = any(isinstance(each, torch.nn.Module) for each in given.values())
    return {"model": [] if has_model else models, "optimizer": list(optimizers.values())}


def _outermost_modules(things: dict[str, Any], covered: set[int]) -> dict[str, Any]:
    """Return the fewest modules that hold all weights and buffers but those whose ids are `covered`."""
    modules = [(name, each) for name, each in things.items() if issubclass(type(each), torch.nn.Module)]
    held = {name: set(map(id, large_values.tensors_of(each))) for name, each in modules}
    chosen, covered = set(), set(covered)
    for name in sorted(held, key=lambda name: -len(held[name])):
        if not held[name] <= covered:
            chosen.add(name)
            covered |= held[name]
    return {name: each for name, each in modules if name in chosen}


def components_beside(
    given: list[kinds.Component], objects: list[Any], things: dict[str, Any]
) -> list[kinds.Component]:
    """Return components for those `things` that have a training's state and are not among the handed-over `objects`."""
    trained = {id(each) for part in given if isinstance(part, kinds.OptimizerComponent) for each in part.trained}
    weights = (
        each for thing in objects if isinstance(thing, torch.nn.Module) for each in large_values.tensors_of(thing)
    )
    found, taken = _outermost_modules(things, set(map(id, weights))), set[int]()
    for thing in objects:
        taken |= _saved_with(thing)
    for name, thing in things.items():
        if id(thing) not in taken and _has_state(thing, trained):
            found[name] = thing
            taken |= _saved_with(thing)
    optimizers = [each for each in (*objects, *found.values()) if isinstance(each, _OPTIMIZER)]
    all_trained = [weight for each in optimizers for weight in samples.parameters(each)]
    made = (hooks.attempt(_component_of, kinds.FOUND + name, thing, all_trained) for name, thing in found.items())
    return list(filter(None, made))


def _saved_with(thing: Any) -> set[int]:
    """Return the ids of an object and of those that its component saves too."""
    held = getattr(thing, "__dict__", {})
    inner = [*held.values(), *held.get("_schedulers", ())] if is_a(thing, *_ENGINE) or "_schedulers" in held else ()
    return set(map(id, (*passes.owners_of(thing), *inner)))


def _has_state(thing: Any, trained: set[int]) -> bool:
    kind = type(thing)
    if issubclass(kind, _OPTIMIZER):  # One that shares weights with a given one works inside or around that.
        return bool(weights := samples.parameters(thing)) and trained.isdisjoint(map(id, weights))
    if issubclass(kind, (_LOADER, kinds.GradScaler)):
        return True
    is_named = issubclass(kind, torch.optim.lr_scheduler.LRScheduler) or _AVERAGE_OR_SCHEDULE.search(kind.__name__)
    return bool(is_named) and hasattr(kind, "load_state_dict") and not issubclass(kind, torch.nn.Module)


def _component_of(name: str, thing: Any, trained: list[Any]) -> kinds.Component | None:
    """Return a component for an object that was found, unless that could not be saved: the rest still can."""
    component = by_type.component_of(name, thing, trained)
    component.signature()
    component.review()
    packing.pack(component.capture(), inline=False)
    return None if any(each.is_meta for each in component.untrained_tensors()) else component
