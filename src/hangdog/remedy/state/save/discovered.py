"""Saves a job that has handed over nothing, by finding its models, optimizers, schedulers and scalers in memory.

The search runs only when a save is due, so a healthy job does not pay for it. Nothing was captured as the step began,
so such a state has no random generators and no position in the data. Its values are the objects' own state dicts.
"""

from __future__ import annotations

import os
import zlib
from collections import Counter, OrderedDict
from typing import Any

import torch

from ....probe import page
from ....probe.objects import is_a
from ...notices import say
from ..components.discovery import TrainedModules, instances, refuse_shards
from ..components.kinds import GradScaler, StateEntry
from ..errors import CannotSave, NotPlain
from ..store import exports, states
from ..tensors import packing, replicas, samples, shard_items, wrappers
from ..tensors.device import raw_bytes, to_host
from ..tracking import identity, starting_step, steps, training_end, weight_checks
from ..tracking.between_updates import BetweenUpdates
from .finite import FiniteCheck
from .rank_state import RankState
from .schedules import OptimizerSettings

GROUP = "ranks-alike"
_ATOMS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def install() -> None:
    """Announce the training after an optimizer's first step, unless the job has handed over its objects."""
    steps.listeners.append(_after_update)


def _after_update(optimizer: Any) -> None:
    announced = page.notes.get("training")
    if announced and announced["number"] != states.DISCOVERED:
        return
    if not announced:
        identity.of_discovered().announce()
        try:
            refuse_shards([*steps.records, *samples.parameters(optimizer)])
            _announce_size(optimizer)
            text = "the weights, optimizer and scheduler can be saved, but not the generators or the data's position"
        except CannotSave as reason:
            text = f"this job cannot be saved: {reason}"
        if os.environ.get(states.VARIABLE):
            text += ". Unless the script loads HANGDOG_RESUME_FROM or its own checkpoint, a restart will be refused"
        say(f"{text}. For an exact resume, use --resume and call hangdog.resume() before the loop", is_routine=True)
    if os.environ.get(states.VARIABLE):
        training_end.examine_loops(states.DISCOVERED)


def _announce_size(optimizer: Any) -> None:
    """Tell the supervisor this rank's share of the optimizer's tensors. The job's others are not known yet."""
    size = sum(map(shard_items.size_of, _tensors_of(optimizer)))
    page.note(state_bytes=(size // replicas.rank_and_world()[1], 0))


def _tensors_of(optimizer: Any) -> list[Any]:
    state = (value for each in optimizer.state.values() if isinstance(each, dict) for value in each.values())
    return list(filter(torch.is_tensor, (*samples.parameters(optimizer), *state)))


class DiscoveredTraining:
    """The models and optimizers found in this process's memory, to be saved when `hangdog.resume()` is not used."""

    @property
    def update(self) -> int:
        return sum(record.steps for record in self.records().values() if not record.wrapped)

    @property
    def weights(self) -> list[Any]:
        return list({id(p): p for optimizer in self.records() for p in samples.parameters(optimizer)}.values())

    def records(self) -> dict[Any, steps.OptimizerRecord]:
        # An optimizer that wraps another comes first, since that is the one that the job will load.
        stepped = (pair for pair in list(steps.records.items()) if pair[1].steps)
        return dict(sorted(stepped, key=lambda pair: pair[1].wrapped))

    def has_begun_step(self) -> bool:
        return True

    def queued_work(self) -> int:
        return sum(record.unpassed_fences() for record in self.records().values())

    def pause(self) -> BetweenUpdates:
        if not self.records():
            raise CannotSave("it has no optimizer that has finished a step")
        refuse_shards([*steps.records, *self.weights])
        return BetweenUpdates(self.records(), list(steps.records.values()))

    def state_to_save(self, pause: BetweenUpdates) -> RankState:
        who, records, trained = identity.TrainingIdentity(**page.notes["training"]), self.records(), self.weights
        if all(record.steps == record.steps_ahead() for record in records.values()):
            raise CannotSave("the GPU has not finished a step")
        step = max(_step_of(optimizer, record) for optimizer, record in records.items())
        found = instances(torch.nn.Module, GradScaler)
        modules = TrainedModules([each for each in found if isinstance(each, torch.nn.Module)], trained, who.world)
        scalers = [each for each in found if isinstance(each, GradScaler) and each._enabled]
        caveats = [*pause.check_unchanged(), *_caveats(records, modules, scalers)]
        settings = [OptimizerSettings(optimizer, record, step) for optimizer, record in records.items()]
        FiniteCheck().scan(filter(wrappers.is_wrapper, (each for one in records for each in _tensors_of(one))))
        document = _document(modules, settings, scalers, caveats)
        weights = [
            StateEntry(f"model{index or ''}.{key}", weight)
            for index, model in enumerate(modules.found)
            for key, weight in model.named_parameters()
        ]
        dense = [each for each in weights if samples.is_dense(each.value)]  # All of them are in the document too.
        state = RankState(who, step, {GROUP: [*dense, StateEntry(exports.KEY, document, is_extra=True)]})
        trained_ids = set(map(id, trained))
        layout = [(each.key, tuple(each.value.shape), id(each.value) in trained_ids) for each in weights]
        state.report.update(
            step=step,
            keys=list(document),
            doubts=list(dict.fromkeys(filter(None, caveats))),
            layout=zlib.crc32(repr(layout).encode()),
            outside_ddp=weight_checks.digest(modules.outside_ddp) if modules.outside_ddp else None,
        )
        return state


training = DiscoveredTraining()


def _step_of(optimizer: Any, record: steps.OptimizerRecord) -> int:
    """Return how many steps the device has finished with this optimizer, counted from the start of training."""
    own, before = _own_count(steps.as_on_device(optimizer)), record.count.before()
    if own is not None and (record.reloaded or before is None):
        return own
    if before is None:
        raise CannotSave(
            "its step is unknown: it resumed from a checkpoint that has no `step` or `global_step` beside the "
            "weights, and its optimizer does not count"
        )
    return max(before + record.steps - record.steps_ahead(), own or 0)


def _own_count(optimizer: Any) -> int | None:
    """Return the step by the optimizer's own counter, or None if it keeps none."""
    state = next(iter(optimizer.state.values()), None)
    if not isinstance(state, dict) or (count := state.get("step")) is None:
        return None
    if getattr(count, "is_cuda", False):
        return int(to_host(raw_bytes(count)).view(count.dtype)[count.storage_offset()])
    return int(count)


def _document(
    modules: TrainedModules, settings: list[OptimizerSettings], scalers: list[Any], caveats: list[str]
) -> dict[str, Any]:
    """Return a checkpoint dict with the keys `model`, `optimizer` and so on, and add what it lacks to `caveats`."""
    schedulers: list[dict[str, Any]] = []
    for original in (state for each in settings for state in each.scheduler_states()):
        schedulers.append({})
        for key, value in original.items():
            try:
                schedulers[-1][key] = _plain(value)
            except NotPlain:  # This is mostly a function, and the scheduler that loads the state has its own.
                caveats.append(f"the scheduler's `{key}` is not saved")
    caveats += [caveat for each in settings for caveat in each.caveats]
    lists = {
        "model": [_plain(model.state_dict()) for model in modules.found],
        "optimizer": [_plain(each.optimizer_state()) for each in settings],
        "scheduler": schedulers,
        "scaler": [_plain(scaler.state_dict()) for scaler in scalers],
    }
    document: dict[str, Any] = {name: each[0] for name, each in lists.items() if each}
    document.update({f"{name}s": each for name, each in lists.items() if len(each) > 1})
    return {**document, "parameters": _plain(modules.loose)} if modules.loose else document


def _plain(value: Any) -> Any:
    """Return the value in containers that `torch.load(weights_only=True)` reads. Its tensors are not copied."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value if samples.is_dense(value) else packing.WholeTensor(value)
    if isinstance(value, dict):
        copy: Any = (type(value) if type(value) in (OrderedDict, Counter) else dict)()
        for key, item in value.items():
            copy[_plain(key)] = _plain(item)
        if type(value) is OrderedDict and hasattr(value, "_metadata"):  # the versions of the modules
            copy._metadata = _plain(value._metadata)
        return copy
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if is_a(value, "numpy", "generic"):  # such as a rate that came from np.cos
        return _plain(value.item())
    raise NotPlain(type(value).__name__)


def _caveats(records: dict[Any, steps.OptimizerRecord], modules: TrainedModules, scalers: list[Any]) -> list[str]:
    pairs = records.items()
    applies = {
        "buffers, such as BatchNorm's statistics, may be from a later forward pass": any(
            next(model.buffers(), None) is not None for model in modules.found
        ),
        "the job wrote to some weights after that step": any(
            not record.updating and steps.versions(optimizer) != record.versions for optimizer, record in pairs
        ),
        "the scaler may be one update behind": any(scaler._per_optimizer_states for scaler in scalers),
        "a scheduler that is not torch's is not saved": any(
            "initial_lr" in optimizer.param_groups[0] and not steps.schedulers(optimizer) and not record.wrapped
            for optimizer, record in pairs
        ),
        "`step` does not allow for the state that the job loaded while it trained": any(
            record.reloaded and _own_count(optimizer) is None for optimizer, record in pairs
        ),
        "trained tensors that are in no module are under `parameters`": bool(modules.loose),
    }
    return [text for text in applies if applies[text]] + [starting_step.origin(each).caveat for each in records]
