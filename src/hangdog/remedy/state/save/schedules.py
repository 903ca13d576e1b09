"""Works out the settings that an optimizer and its schedulers would have at the next step, without changing them."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ..tracking import steps


class OptimizerSettings:
    """Holds copies of an optimizer's settings and schedulers, as of the last step that the device has finished."""

    def __init__(self, optimizer: Any, record: steps.OptimizerRecord, step: int) -> None:
        """Copy the optimizer's param groups and schedulers as they were at the step where the GPU is."""
        self.caveats: list[str] = []
        self._optimizer = optimizer
        then = queued.settings if (queued := record.next_on_device()) else steps.settings(optimizer)
        self._copy = copied = object.__new__(type(optimizer))
        vars(copied).update(vars(optimizer), param_groups=[dict(then.get(id(g), g)) for g in optimizer.param_groups])
        self._schedulers = [_scheduler_copy(scheduler, copied, then) for scheduler in steps.schedulers(optimizer)]
        for scheduler in self._schedulers:
            if _steps_taken(scheduler) == step - 1:
                self._catch_up(scheduler, step)

    def _catch_up(self, scheduler: Any, step: int) -> None:
        """Step a scheduler's copy, where the job is stuck between the optimizer's step and the scheduler's."""
        in_place = any(isinstance(group.get("lr"), torch.Tensor) for group in self._copy.param_groups)
        if step > 1 and not in_place and not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step()
        else:
            self.caveats.append("the scheduler may be one step behind")

    def optimizer_state(self) -> Any:
        state = steps.as_on_device(self._optimizer).state_dict()
        for saved, group in zip(state.get("param_groups", ()), self._copy.param_groups):
            saved.update({key: value for key, value in group.items() if key in saved and key != "params"})
        return state

    def scheduler_states(self) -> list[dict[str, Any]]:
        return [scheduler.state_dict() for scheduler in self._schedulers]


def _steps_taken(scheduler: Any) -> int:
    first_of_chain = getattr(scheduler, "_schedulers", [None])[0]
    return int(getattr(scheduler, "last_epoch", None) or getattr(first_of_chain, "last_epoch", 0))


def _scheduler_copy(scheduler: Any, optimizer: Any, settings: dict[int, Any]) -> Any:
    copied = copy.copy(scheduler)
    vars(copied).update(settings.get(id(scheduler), {}), optimizer=optimizer)
    if hasattr(copied, "_schedulers"):
        copied._schedulers = [_scheduler_copy(part, optimizer, settings) for part in copied._schedulers]
    return copied
