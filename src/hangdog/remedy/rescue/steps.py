"""Follows each optimizer, so that a rescue knows which step its tensors are at and whether they are between two.

On a GPU the program runs ahead of the device. When a kernel sticks, Python may have finished steps that the device
has not begun. So each step is fenced by two events, and what Python knew before it is kept until the device is past it.
"""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections import deque
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...probe import hooks, progress
from .device import prepare

MOST_IN_FLIGHT = 1024  # CUDA's own queue of launches is no longer than this
_CLOSURES = (types.FunctionType, types.MethodType, functools.partial)
_version = operator.attrgetter("_version")

records: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
_schedulers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_stepped: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()  # in order of the first step


class Flight:
    """A step that the device may not have finished, and the settings that Python had before it."""

    def __init__(self, optimizer: Any, device: Any) -> None:
        self.settings = settings(optimizer)
        self.stream = torch.cuda.current_stream(device)
        self.begun = self.stream.record_event()
        self.ended: Any = None


class Record:
    def __init__(self) -> None:
        self.steps = 0
        self.updating = False
        self.versions = 0  # of the weights, which every change in place raises
        self.flights: deque[Flight] = deque(maxlen=MOST_IN_FLIGHT)
        self.captured = False  # in a CUDA graph, whose replays we do not see
        self.loaded = False
        self.turn, self.period = 0, 1  # when it stepped last and how often it does, in steps of the first optimizer


def install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)
    hooks.observe(torch.optim.Optimizer, "_patch_step_function", _created)  # which its __init__ calls
    hooks.observe(torch.optim.Optimizer, "load_state_dict", lambda own, *_: setattr(_record(own), "loaded", True))
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"):
        hooks.observe(getattr(lr_scheduler, name), "__init__", after=lambda _, own, *rest: _schedulers.setdefault(own))
    hooks.after_import("torch._dynamo", _keep_from_compiler)


def _keep_from_compiler(_module: object) -> None:
    global _begin, _end
    _begin, _end = torch.compiler.disable(_begin), torch.compiler.disable(_end)
    for code in (_before.__code__, _after.__code__, hooks.quietly.__code__):
        progress.never_compile(code)


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def versions(optimizer: Any) -> int:
    return sum(map(_version, parameters(optimizer)))


def schedulers(optimizer: Any) -> list[Any]:
    """Those that the job steps, without the ones inside a chain."""
    own = [each for each in list(_schedulers) if getattr(each, "optimizer", None) is optimizer]
    inner = [part for each in own for part in getattr(each, "_schedulers", ())]
    return [each for each in own if each not in inner]


def settings(optimizer: Any) -> dict[int, Any]:
    """Shallow copies of what changes outside the tensors, by the id of the original: its groups and its schedulers."""
    found = {id(group): dict(group) for group in optimizer.param_groups}
    own = (each for each in list(_schedulers) if getattr(each, "optimizer", None) is optimizer)
    return found | {id(each): dict(vars(each)) for each in own}


def leader() -> Record:
    """The optimizer that begins each round of steps."""
    return next(iter(_stepped.values()))


def _created(optimizer: Any) -> None:
    _record(optimizer)


def _record(optimizer: Any) -> Record:
    return records.get(optimizer) or records.setdefault(optimizer, Record())


def _before(optimizer: Any, args: Any, kwargs: Any) -> Any:
    return hooks.quietly(_begin, optimizer, args, kwargs)


def _after(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    hooks.quietly(_end, optimizer)


def _begin(optimizer: Any, args: Any, kwargs: Any) -> Any:
    record = _record(optimizer)
    _start_update(optimizer, record)
    if isinstance(kwargs.get("closure"), _CLOSURES):
        return args, {**kwargs, "closure": _outside_update(kwargs["closure"], optimizer, record)}
    if len(args) == 2 and isinstance(args[1], _CLOSURES):
        return (args[0], _outside_update(args[1], optimizer, record)), kwargs
    return None


def _outside_update(closure: Any, optimizer: Any, record: Record) -> Any:
    """Lightning runs the forward and backward passes inside `step`, before the optimizer has changed anything."""
    before: int | None = versions(optimizer)

    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal before
        untouched, before = before == hooks.quietly(versions, optimizer), None
        if untouched:
            record.updating = False
        try:
            loss = closure(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        if untouched:
            hooks.quietly(_start_update, optimizer, record)
        return loss

    progress.never_compile(watched.__code__)
    return watched


def _start_update(optimizer: Any, record: Record) -> None:
    record.updating = True
    device = next(group["params"][0].device for group in optimizer.param_groups if group["params"])
    if device.type != "cuda":
        return
    if torch.cuda.is_current_stream_capturing():
        record.captured = True
        return
    if not record.steps:
        hooks.quietly(prepare, parameters(optimizer))
    flights = record.flights
    if flights and flights[-1].ended is None:
        flights.pop()
    while flights and flights[0].ended.query():
        flights.popleft()
    flights.append(Flight(optimizer, device))


def _end(optimizer: Any) -> None:
    record = _record(optimizer)
    now = versions(optimizer)
    if record.updating:  # not so the second time, where one optimizer's step calls its base class's
        record.steps += 1
        _stepped.setdefault(optimizer, record)
        clock = leader().steps
        record.turn, record.period = clock, clock - record.turn
    if record.flights and not record.captured:
        record.flights[-1].ended = record.flights[-1].stream.record_event()
    record.versions, record.updating = now, False
