"""Saves what a LightningModule, its callbacks and its datamodule keep, through Lightning's checkpoint hooks."""

from __future__ import annotations

import re
from typing import Any

from ..components.kinds import Component, StateDictComponent
from ..errors import reason_of
from ..tensors import packing
from ..tracking import resumes
from .training import named

# `on_save_checkpoint` is called at every step, so one that seems to write, print or communicate is left alone.
_HAS_EFFECTS = re.compile(r"save|dump|open|write|print|log|info|upload|push|barrier|gather|reduce|broadcast|^load")


def _overrides(thing: Any, method: str, base: type) -> bool:
    return getattr(type(thing), method) is not getattr(base, method)


def with_state_dict(trainer: Any, package: Any) -> list[Any]:
    """Return the callbacks and the datamodule that have a `state_dict` of their own."""
    found = [each for each in trainer.callbacks if _overrides(each, "state_dict", package.Callback)]
    data = trainer.datamodule
    return [*found, data] if data is not None and _overrides(data, "state_dict", package.LightningDataModule) else found


def components_of(trainer: Any, package: Any) -> list[Component]:
    """Return a saver for the module, and for each callback of the job's, if it has both checkpoint hooks.

    Lightning's own callbacks use them for the weights of a module, and such a module is saved like any other.
    """
    module = trainer.lightning_module
    found = [("module", _Hooks(module, trainer, ()))] if _has_hooks(module, package.LightningModule) else []
    for name, each in named(trainer.callbacks).items():
        if _has_hooks(each, package.Callback) and not each.on_save_checkpoint.__module__.startswith(package.__name__):
            found.append((name, _Hooks(each, trainer, (trainer, module))))
    return [_HookComponent(f"_hooks.{name}", each) for name, each in found]


def _has_hooks(owner: Any, base: type) -> bool:
    return _overrides(owner, "on_save_checkpoint", base) and _overrides(owner, "on_load_checkpoint", base)


def owners_of(trainer: Any, package: Any) -> dict[str, Any]:
    """Return by name the callbacks whose attributes are saved."""
    stock = package.callbacks
    # These two leave out of their state dict when they last saved or averaged.
    counting = (stock.ModelCheckpoint, getattr(stock, "WeightAveraging", ()))
    found = {}
    for name, each in named(trainer.callbacks).items():
        is_stock = type(each).__module__.startswith(package.__name__) or isinstance(each, stock.ProgressBar)
        if isinstance(each, counting) or not is_stock:
            found[name] = each
    return found


class _Hooks:
    """Presents as a state dict what one object's `on_save_checkpoint` adds to a checkpoint."""

    def __init__(self, owner: Any, trainer: Any, arguments: tuple[Any, ...]) -> None:
        self._owner, self._trainer, self._arguments = owner, trainer, arguments
        self.obstacle = ""
        called = getattr(getattr(owner.on_save_checkpoint, "__code__", None), "co_names", ())
        if any(_HAS_EFFECTS.search(name) for name in called if name != "on_save_checkpoint"):
            self.obstacle = "it may do more than fill in the checkpoint"

    def _empty(self) -> dict[str, Any]:
        counts = {"epoch": self._trainer.current_epoch, "global_step": self._trainer.global_step}
        return {**counts, "state_dict": {}, "callbacks": {}, "optimizer_states": [], "lr_schedulers": []}

    def state_dict(self) -> dict[str, Any]:
        checkpoint = self._empty()
        try:
            if not self.obstacle:
                self._owner.on_save_checkpoint(*self._arguments, checkpoint)
                packing.pack(checkpoint, inline=False)
        except Exception as error:
            self.obstacle = reason_of(error).partition(":")[0]
        return {} if self.obstacle else checkpoint

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint and (checkpoint.keys() != self._empty().keys() or checkpoint["state_dict"]):
            weights = {**self._trainer.lightning_module.state_dict(), **checkpoint["state_dict"]}
            try:
                self._owner.on_load_checkpoint(*self._arguments, {**checkpoint, "state_dict": weights})
            except Exception as error:
                resumes.stop(f"`{type(self._owner).__name__}.on_load_checkpoint` raised {type(error).__name__}")


class _HookComponent(StateDictComponent):
    """Saves what an `on_save_checkpoint` adds, or says why it does not."""

    changes_in_update = True

    def __init__(self, name: str, hooks: _Hooks) -> None:
        super().__init__(name, hooks, [])

    def signature(self) -> dict[str, str]:
        return {}

    def caveats(self) -> list[str]:
        owner, why = type(self.thing._owner).__name__, self.thing.obstacle
        return [f"what `{owner}.on_save_checkpoint` adds is not saved ({why})"] if why else []
