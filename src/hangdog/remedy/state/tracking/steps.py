"""Follows each optimizer, so that a save knows which step its tensors are at and whether they are between two.

On a GPU the program runs ahead of the device. When a kernel sticks, Python may have finished steps that the device has
not begun. So each step is fenced by two events, and what Python knew before it is kept until the device is past it.
"""

from __future__ import annotations

import functools
import itertools
import operator
import time
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ....probe import hooks, progress
from ..tensors import device, samples
from . import starting_step, update_barrier
from .host_counters import HostCounters

MOST_IN_FLIGHT = 1024  # CUDA's own queue of launches is no longer than this
GAPS_KEPT = 4
_CLOSURES = (types.FunctionType, types.MethodType, functools.partial)
_version = operator.attrgetter("_version")

records: weakref.WeakKeyDictionary[Any, OptimizerRecord] = weakref.WeakKeyDictionary()
_schedulers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_stepped: weakref.WeakKeyDictionary[Any, OptimizerRecord] = weakref.WeakKeyDictionary()  # in order of the first step
_trainers: list[tuple[list[weakref.ref[Any]], StepCount]] = []  # sampled weights that still live, and who trained them
_ticks = itertools.count(1)
listeners: list[Callable[[Any], None]] = []  # each is given the optimizer whose update is ending
before_first_update: list[Callable[[Any], None]] = []  # each is given an optimizer that is about to take its first step


class QueuedStep:
    """Holds an optimizer step that the GPU may not have finished, with what Python had before it."""

    def __init__(self, optimizer: Any, record: OptimizerRecord, gpu: Any) -> None:
        self.steps, self.tick, self.samples = record.steps, next(_ticks), record.samples
        self.is_mid_round = len(_stepped) > 1 and is_mid_round(_stepped.values())
        self.settings, self.counters = settings(optimizer), HostCounters(optimizer, record.counters)
        self.stream = torch.cuda.current_stream(gpu)
        self.begun = self.stream.record_event()
        self.ended: Any = None


class StepCount:
    """Counts one optimizer's steps. It outlives the optimizer, for another that takes over its weights."""

    def __init__(self) -> None:
        self.steps = 0
        self.origin: int | None = 0
        self.predecessor: StepCount | None = None
        self.taken_over_at = 0  # the predecessor's steps, at this one's first

    def before(self) -> int | None:
        """Return how many steps were finished before this optimizer's first, or None if that is unknown."""
        count, inherited = self, 0
        while count.predecessor and count.predecessor.steps == count.taken_over_at:  # else the two take turns
            count, inherited = count.predecessor, inherited + count.taken_over_at
        return None if count.origin is None else count.origin + inherited


class OptimizerRecord:
    """What is known of one optimizer: its step count, whether it is in `step()` now, and samples of its weights."""

    def __init__(self) -> None:
        self.count = StepCount()
        self.updating = False
        self.tick = 0  # the order of the optimizers' last steps
        self.versions = 0  # of the weights, which a change in place raises unless it goes through `.data`
        self.sampled: list[Any] = []  # weights
        self.samples: list[Any] | None = None  # of them, as the last step left them
        self.gaps: deque[tuple[int, list[Any], list[Any]]] = deque(maxlen=GAPS_KEPT)  # after a step, before the next
        self.queued_steps: deque[QueuedStep] = deque(maxlen=MOST_IN_FLIGHT)
        self.counters: HostCounters | None = None  # before the latest of those
        self.first_stepped_at = self.stepped_at = 0.0  # kept only on a GPU
        self.captured = False  # in a CUDA graph, whose replays we do not see
        self.wrapped = False  # another optimizer's step takes this one's
        self.reloaded = False  # it was given a state after its first step
        self.turn, self.period = 0, 1  # when it stepped last and how often it does, in steps of the first optimizer

    @property
    def steps(self) -> int:
        return self.count.steps

    @property
    def seconds_per_step(self) -> float:
        return (self.stepped_at - self.first_stepped_at) / max(1, self.steps - 1)

    def unfinished(self) -> list[QueuedStep]:
        """Return the steps that Python has begun and the GPU has not finished, the oldest first."""
        begun = (each for each in list(self.queued_steps) if each.ended is not None or self.updating)
        return list(itertools.dropwhile(lambda each: each.ended is not None and each.ended.query(), begun))

    def next_on_device(self) -> QueuedStep | None:
        """Return the oldest step that the GPU has not finished, or None if it is level with Python."""
        return next(iter(self.unfinished()), None)

    def steps_ahead(self) -> int:
        """Return how many steps Python has finished and the GPU has not."""
        return self.steps - (self.next_on_device() or self).steps

    def unpassed_fences(self) -> int:
        """Return how many beginnings and ends of queued steps the GPU has yet to pass."""
        unfinished = self.unfinished()
        return 2 * len(unfinished) - (1 if unfinished and unfinished[0].begun.query() else 0)

    def finished_gaps(self) -> list[tuple[list[Any], list[Any]]]:
        """Return pairs of weight samples from just after a step and just before the next, if the GPU is past both."""
        finished = self.steps - self.steps_ahead()
        return [(after, before) for step, after, before in list(self.gaps) if step < finished]


def install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)
    hooks.observe(torch.optim.Optimizer, "_patch_step_function", _created)  # which its __init__ calls
    hooks.observe(torch.optim.Optimizer, "load_state_dict", _loading)
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"):
        hooks.observe(getattr(lr_scheduler, name), "__init__", after=lambda _, own, *rest: _schedulers.setdefault(own))
    hooks.after_import("torch._dynamo", _keep_from_compiler)


def _keep_from_compiler(_module: object) -> None:
    global _begin, _end
    _begin, _end = torch.compiler.disable(_begin), torch.compiler.disable(_end)
    for code in (_before.__code__, _after.__code__, hooks.quietly.__code__):
        progress.never_compile(code)


def versions(optimizer: Any) -> int:
    return sum(map(_version, samples.parameters(optimizer)))


def as_on_device(optimizer: Any) -> Any:
    """Return the optimizer, or if the GPU is behind, a copy with the counters of the step that its tensors are at."""
    queued = records[optimizer].next_on_device() if optimizer in records else None
    if not queued:
        return optimizer
    copied = object.__new__(type(optimizer))
    vars(copied).update(vars(optimizer), state=queued.counters.put_back(optimizer.state))
    return copied


def schedulers(optimizer: Any) -> list[Any]:
    """Return the optimizer's schedulers that the job steps itself, without those inside a chain."""
    own = _all_schedulers(optimizer)
    inner = [part for each in own for part in getattr(each, "_schedulers", ())]
    return [each for each in own if each not in inner]


def settings(optimizer: Any) -> dict[int, Any]:
    """Return shallow copies of the optimizer's parameter groups and schedulers, keyed by the id of the original."""
    found = {id(group): dict(group) for group in optimizer.param_groups}
    return found | {id(each): dict(vars(each)) for each in _all_schedulers(optimizer)}


def _all_schedulers(optimizer: Any) -> list[Any]:
    return [each for each in list(_schedulers) if _stands_for(getattr(each, "optimizer", None), optimizer)]


def _stands_for(held: Any, optimizer: Any) -> bool:
    """Return whether `held` is the optimizer, or a wrapper of it that takes no steps of its own, as Accelerate's."""
    if held is optimizer or held is None or held in records:
        return held is optimizer
    return not _record(optimizer).wrapped and hooks.attempt(_first_weight, held) is _first_weight(optimizer)


def _first_weight(optimizer: Any) -> Any:
    return next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)


def first_optimizer() -> OptimizerRecord:
    """Return the tracking record of the optimizer that stepped first, which is taken to begin each iteration."""
    return next(iter(_stepped.values()))


def is_mid_round(among: Iterable[OptimizerRecord]) -> bool:
    """Return whether, of several optimizers, the first has stepped in this iteration and one of these is still due."""
    return bool(_stepped) and any(each.period and first_optimizer().steps - each.turn == each.period for each in among)


def _created(optimizer: Any) -> None:
    _record(optimizer)


def _loading(optimizer: Any, *_: object) -> None:
    record = _record(optimizer)
    record.reloaded = record.steps > 0


def _record(optimizer: Any) -> OptimizerRecord:
    return records.get(optimizer) or records.setdefault(optimizer, OptimizerRecord())


def _before(optimizer: Any, args: Any, kwargs: Any) -> Any:
    return hooks.quietly(_begin, optimizer, args, kwargs)


def _after(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    hooks.quietly(_end, optimizer)


def _begin(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Record that `optimizer.step()` has begun. If it has a closure, return its arguments with that wrapped."""
    record = _record(optimizer)
    if not record.steps and not record.updating:
        _relate_to_others(optimizer, record)
        for listener in before_first_update:
            hooks.quietly(listener, optimizer)
    _start_update(optimizer, record)
    steps = record.steps
    if record.samples and not steps & (steps - 1) and not record.captured:  # after steps 1, 2, 4 and so on
        record.gaps.append((steps, record.samples, samples.take(record.sampled)))
    if isinstance(kwargs.get("closure"), _CLOSURES):
        return args, {**kwargs, "closure": _outside_update(kwargs["closure"], optimizer, record)}
    if len(args) == 2 and isinstance(args[1], _CLOSURES):
        return (args[0], _outside_update(args[1], optimizer, record)), kwargs
    return None


def _relate_to_others(optimizer: Any, record: OptimizerRecord) -> None:
    """Find out, before an optimizer's first step, whether it works inside another optimizer or takes over from one."""
    record.sampled, weights = samples.chosen(optimizer), set(map(id, samples.parameters(optimizer)))
    _trainers[:] = [(refs, count) for refs, count in _trainers if any(ref() is not None for ref in refs)]
    sharing = [count for refs, count in _trainers if any(id(ref()) in weights for ref in refs)]
    record.wrapped = any(other.updating and other.count in sharing for other in list(records.values()))
    earlier = next((count for count in reversed(sharing) if count.steps), None)
    record.count.predecessor, record.count.taken_over_at = earlier, earlier.steps if earlier else 0
    _trainers[:] = [*_trainers[-63:], (list(map(weakref.ref, record.sampled)), record.count)]


def _outside_update(closure: Any, optimizer: Any, record: OptimizerRecord) -> Any:
    """Wrap a step's closure so that its first call does not count as part of the update.

    Lightning runs the forward and backward passes there.
    """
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


def _start_update(optimizer: Any, record: OptimizerRecord) -> None:
    was_updating, record.updating = record.updating, True  # set first, so that whoever closes the barrier sees it
    if update_barrier.closed_until and not (was_updating or record.wrapped or is_mid_round(list(_stepped.values()))):
        record.updating = False
        update_barrier.wait()
        record.updating = True
    record.captured = record.captured or device.is_capturing()
    if record.captured:
        return
    if not record.steps:
        hooks.quietly(device.prepare, samples.parameters(optimizer))
    if (gpu := _first_weight(optimizer).device).type == "cuda":
        _queue(optimizer, record, gpu)


def _queue(optimizer: Any, record: OptimizerRecord, gpu: Any) -> None:
    queued_steps, record.stepped_at = record.queued_steps, time.monotonic()
    if not record.steps:
        record.first_stepped_at = record.stepped_at
    if queued_steps and queued_steps[-1].ended is None:
        queued_steps.pop()
    while queued_steps and queued_steps[0].ended.query():
        queued_steps.popleft()
    queued_steps.append(QueuedStep(optimizer, record, gpu))
    record.counters = queued_steps[-1].counters


def _end(optimizer: Any) -> None:
    record = _record(optimizer)
    if record.updating:  # not so the second time, where one optimizer's step calls its base class's
        if not record.steps:
            record.count.origin = starting_step.origin(optimizer).step
        record.count.steps += 1
        _stepped.setdefault(optimizer, record)
        clock = first_optimizer().steps
        record.turn, record.period = clock, clock - record.turn
        for listener in listeners:
            hooks.quietly(listener, optimizer)
    now = versions(optimizer)
    record.tick = next(_ticks)
    record.samples = None if record.captured else hooks.quietly(samples.take, record.sampled)
    if record.queued_steps and not record.captured:
        record.queued_steps[-1].ended = record.queued_steps[-1].stream.record_event()
    record.versions, record.updating = now, False
