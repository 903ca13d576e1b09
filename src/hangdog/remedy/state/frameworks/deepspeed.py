"""Saves a DeepSpeed engine with ZeRO stage 1 to 3.

Each rank's fp32 partitions are its weights, and the rest is rebuilt from them.
"""

from __future__ import annotations

from typing import Any

import torch

from ....probe.objects import is_a
from ..components.kinds import (
    Component,
    ModuleComponent,
    OptimizerComponent,
    StateDictComponent,
    StateSource,
)
from .base import Framework

_COUNTS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _claim(objects: dict[str, Any]) -> list[Component]:
    """Remove DeepSpeed engines and their models, optimizers and schedulers from `objects`, and return their savers."""
    engines = {name: e for name, e in objects.items() if is_a(e, "deepspeed.runtime.engine", "DeepSpeedEngine")}
    found = [component for name, engine in engines.items() for component in _components_of(name, engine)]
    covered = {id(x) for e in engines.values() for x in (e, e.module, e.optimizer, e.basic_optimizer, e.lr_scheduler)}
    for name in [name for name, thing in objects.items() if id(thing) in covered]:
        del objects[name]
    return found


def _components_of(name: str, engine: Any) -> list[Component]:
    if type(engine).__name__ != "DeepSpeedEngine":
        raise NotImplementedError(f"DeepSpeed's {type(engine).__name__} is not supported")
    zero, stage = engine.optimizer, int(engine.zero_optimization_stage())
    if not stage or not (stage == 3 or hasattr(zero, "single_partition_of_fp32_groups")):
        raise NotImplementedError(f"of DeepSpeed's optimizers only ZeRO's are supported, not {type(zero).__name__}")
    if any(getattr(zero, each, None) for each in ("swap_optimizer", "params_in_nvme_and_cpu", "zenflow", "use_muon")):
        raise NotImplementedError("DeepSpeed's NVMe offload, ZenFlow and Muon are not supported")
    found = [_Module(name, engine.module), _Partitions("optimizer", zero, stage), _Counts("_engine", engine)]
    return found + ([StateDictComponent("scheduler", engine.lr_scheduler, [])] if engine.lr_scheduler else [])


class _Module(ModuleComponent):
    """Saves the buffers and frozen weights of a DeepSpeed engine's module. ZeRO holds the trained weights."""

    def __init__(self, name: str, module: Any) -> None:
        super().__init__(name, module, {id(weight) for weight in module.parameters() if weight.requires_grad})
        self._shapes = {key: str(list(getattr(each, "ds_shape", each.shape))) for key, each in self.weights.items()}
        self.weights = {key: getattr(p, "ds_tensor", p) for key, p in self.weights.items() if not p.requires_grad}
        self._frozen = self.weights

    def signature(self) -> dict[str, str]:
        return {**super().signature(), **self._shapes}


class _Partitions(OptimizerComponent):
    """Saves ZeRO's fp32 partitions and their optimizer state.

    ZeRO steps the inner optimizer once for each partition.
    """

    def __init__(self, name: str, zero: Any, stage: int) -> None:
        super().__init__(name, zero.optimizer)
        self._zero, self._stage, self._has_begun = zero, stage, False
        self.trained = list(zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups)
        self.updates_per_step = len(self.trained)

    def is_as_given(self) -> bool:
        return True  # ZeRO swaps its groups at each step, and never the partitions

    def signature(self) -> dict[str, str]:
        return {**super().signature(), "ZeRO stage": str(self._stage)}

    def load(self, saved: StateSource) -> None:
        super().load(saved)
        if self._has_begun:  # within a step, which goes on to do what follows
            return
        self._has_begun, zero = True, self._zero
        if self._stage == 3:
            zero._partition_all_parameters()
            for group in range(self.updates_per_step):
                zero._reassign_or_swap_out_partitioned_parameters(group)
            zero.checkpoint_event_epilogue()
        else:
            with torch.no_grad():
                zero.update_lp_params()


class _Counts(Component):
    """Saves a DeepSpeed engine's step counters and its loss scale."""

    def __init__(self, name: str, engine: Any) -> None:
        super().__init__(name)
        self._owners = ((engine, _COUNTS), (engine.optimizer.loss_scaler, _SCALE))

    def capture(self) -> Any:
        return [{key: getattr(owner, key) for key in keys if hasattr(owner, key)} for owner, keys in self._owners]

    def restore(self, captured: Any) -> None:
        for (owner, _), values in zip(self._owners, captured):
            for key, value in values.items():
                setattr(owner, key, value)


FRAMEWORK = Framework(claim=_claim)
