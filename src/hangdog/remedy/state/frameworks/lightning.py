"""Resumes a Lightning Trainer, with no edit to the job.

Lightning's own way to restart starts the data over and saves no generators, so it is not used. The loop enters the
epoch as if for the first time. Just before its first batch, it is given its counts and its position in the data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from ....probe import hooks
from .. import tracked
from ..components import data_position, generators
from ..components.kinds import Component
from ..errors import CannotResume
from ..load import recognition
from ..tensors import packing
from ..tracking import exit_hold
from . import own_checkpoints
from .base import Framework, around, components_of, prepare, run_loop

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def _install() -> None:
    wrappers: dict[tuple[str, str, str], Callable[..., Any]] = {
        ("loops.fit_loop", "_FitLoop", "run"): _run,
        ("loops.training_epoch_loop", "_TrainingEpochLoop", "advance"): _advance,
        ("loops.fetchers", "_PrefetchDataFetcher", "__iter__"): _open,
        ("trainer.trainer", "Trainer", "save_checkpoint"): _save_checkpoint,
        ("trainer.connectors.checkpoint_connector", "_CheckpointConnector", "_select_ckpt_path"): _select,
    }
    for package, fabric in _PACKAGES.items():
        for (module, kind, name), wrapper in wrappers.items():
            hooks.after_import(f"{package}.{module}", functools.partial(_patch, kind, name, wrapper))
        hooks.after_import(f"{fabric}.strategies.launchers.subprocess_script", _hold_killer)


def _patch(kind: str, name: str, wrapper: Callable[..., Any], module: Any) -> None:
    around(getattr(module, kind), name, wrapper)


def _hold_killer(module: Any) -> None:
    """Have the state saved before Lightning's rank 0 kills all ranks, as it does when one has died."""
    hooks.observe(module._ChildProcessObserver, "_terminate_all", lambda _: exit_hold.hold_failure())


def _select(stock: Callable[..., Any], connector: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = stock(connector, task, *args, **kwargs)
    return (own_checkpoints.newer(recognition.enter({})) if task == "fit" else None) or chosen


def _save_checkpoint(
    stock: Callable[..., Any], trainer: Any, filepath: Any, weights_only: Any = None, *rest: Any, **kwargs: Any
) -> None:
    stock(trainer, filepath, weights_only, *rest, **kwargs)
    if not weights_only:
        hooks.quietly(own_checkpoints.written, filepath, trainer.global_step // max(1, len(trainer.optimizers)))


def _run(stock: Callable[..., Any], loop: Any) -> Any:
    trainer = loop.trainer
    if prepared := prepare(lambda: _components(trainer)):
        training, found, saved = prepared
        tracking = tracked.TrackedTraining(training, found, has_loader=True)
        tracking.start(saved, trainer.global_step // len(trainer.optimizers))
        if tracking.resumption:
            for each in _loops(loop):
                each.on_iteration_done()  # forget any checkpoint of its own
            for count in (loop.epoch_progress.total, loop.epoch_progress.current):
                count.ready, count.started = count.ready - 1, count.started - 1
    return run_loop(lambda: stock(loop), lambda: _has_finished(trainer))


def _has_finished(trainer: Any) -> bool:
    """Return whether Lightning's fit ran to its end or stopped early on a metric, not at `max_time` or on request."""
    if trainer.should_stop:
        return any(each.stopped_epoch for each in trainer.early_stopping_callbacks)
    # A stream of unknown length may have ended at a time limit of its own.
    return bool(0 <= trainer.max_steps <= trainer.global_step or math.isfinite(trainer.num_training_batches))


def _components(trainer: Any) -> list[Component]:
    if not trainer.optimizers or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
        raise NotImplementedError("it has no optimizer")
    if type(trainer.strategy).__name__ == "DeepSpeedStrategy":
        raise NotImplementedError("Lightning's DeepSpeed strategy is not supported")
    if "dataloader_iter" in trainer.lightning_module.training_step.__code__.co_varnames[:2]:
        raise NotImplementedError("its `training_step` fetches its own batches")
    objects = {"model": trainer.lightning_module, "optimizer": list(trainer.optimizers), "data": _Data(trainer)}
    objects["scheduler"] = [config.scheduler for config in trainer.lr_scheduler_configs]
    objects.update(scaler=getattr(trainer.precision_plugin, "scaler", None), _progress=_Progress(trainer))
    helpers = (each for each in (*trainer.callbacks, trainer.datamodule) if each is not None)
    objects["_callback"] = [each for each in helpers if each.state_dict()]
    return components_of(objects)


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for inner in list(vars(loop).values()):
        if hasattr(type(inner), "on_iteration_done"):
            yield from _loops(inner)


def _data() -> _Data | None:
    components = tracked.current.components if tracked.current else []
    return next((each for each in components if isinstance(each, _Data)), None)


def _open(stock: Callable[..., Any], fetcher: Any) -> Any:
    if (data := _data()) and fetcher is data.fetcher:
        order = hooks.quietly(lambda: data_position.order_of(data.loaders))
        data.position = {"order": order, "first": None, "served": 0}
    return stock(fetcher)


def _advance(stock: Callable[..., Any], loop: Any, fetcher: Any) -> Any:
    if (tracking := tracked.current) and (data := _data()):
        if tracking.resumption and data.resumed:
            tracking.resumption.rewind()
            data.catch_up()
            tracking.arrive()
        if not fetcher.done and not loop.restarting:
            hooks.quietly(data.before_fetch, loop.batch_progress.current.ready)
            hooks.quietly(tracking.begin)
    return stock(loop, fetcher)


class _Data(Component):
    """Saves the position of Lightning's fit loop in its training loaders."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("data")
        self._trainer = trainer
        self.position: dict[str, Any] = {}
        self.resumed: dict[str, Any] | None = None
        self._skipped = 0  # batches that the loop counts and this pass never gave, as after its own checkpoint

    @property
    def fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def caveats(self) -> list[str]:
        module = self._trainer.lightning_module
        owner = next(kind for kind in type(module).__mro__ if "on_save_checkpoint" in vars(kind))
        extra = [] if owner.__name__ == "CheckpointHooks" else ["what `on_save_checkpoint` adds is not saved"]
        return [caveat for loader in self.loaders for caveat in data_position.caveats_of(loader)] + extra

    def before_fetch(self, counted: int) -> None:
        if not self.position["first"]:
            self.position["first"], self._skipped = packing.pack(generators.capture())[0], counted
            self.position["outline"] = [data_position.signature_of(loader) for loader in self.loaders]
        self.position.update(served=counted - self._skipped, counted=counted)

    def capture(self) -> Any:
        return self.position

    def restore(self, captured: Any) -> None:
        self.resumed = captured

    def catch_up(self) -> None:
        assert self.resumed
        position, self.resumed, loaders, fetcher = self.resumed, None, self.loaders, self.fetcher
        if (signature := [data_position.signature_of(loader) for loader in loaders]) != position["outline"]:
            raise CannotResume(f"the data was {position['outline']} and is now {signature}")
        data_position.restore_order(loaders, position["order"])
        iter(fetcher)
        generators.restore(packing.unpack(position["first"]))
        may_skip = len(loaders) == 1 and data_position.is_indexed(loaders[0]) and not hasattr(loaders[0], "state_dict")

        def count(batches: int) -> None:
            fetcher.fetched += batches

        data_position.replay(fetcher, position["served"], may_skip, count)
        self.position, self._skipped = position, position["counted"] - position["served"]
        count(self._skipped)


class _Progress(Component):
    """Saves the epoch, batch and step counters of Lightning's loops."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("_progress")
        self._trainer = trainer
        held = [each for loop in _loops(trainer.fit_loop) for each in vars(loop).values()]
        self._counts = [count for each in held for count in _counts(each)]

    def signature(self) -> dict[str, str]:
        return {"accumulate_grad_batches": str(self._trainer.accumulate_grad_batches), "counts": str(len(self._counts))}

    def capture(self) -> Any:
        counts = [{key: value for key, value in vars(each).items() if isinstance(value, int)} for each in self._counts]
        return counts, self._trainer.fit_loop.epoch_loop._batches_that_stepped

    def restore(self, captured: Any) -> None:
        counts, self._trainer.fit_loop.epoch_loop._batches_that_stepped = captured
        for each, values in zip(self._counts, counts):
            vars(each).update(values)


def _counts(thing: Any) -> Iterator[Any]:
    """Yield Lightning's progress trackers within this object. Their `state_dict` is too slow for every step."""
    if any(kind.__name__ == "_BaseProgress" for kind in type(thing).__mro__):
        yield thing
        for inner in vars(thing).values():
            yield from _counts(inner)


FRAMEWORK = Framework(install=_install)
