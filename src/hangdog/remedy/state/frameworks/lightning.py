"""Resumes a Lightning Trainer, with no edit to the job.

Lightning's own way to restart starts the data over and saves no generators, so its loop is not told of a restart. It
enters the epoch as if for the first time. Just before its first batch, it is given its counts and its position in the
data. Callbacks and the module get their state through Lightning's checkpoint hooks.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from ....probe import hooks
from ...notices import say
from ..components import found, generators
from ..components.kinds import Component
from ..load.saved_state import SavedState
from ..tracking import exit_hold, frames, resumes
from . import lightning_hooks, lightning_loggers, own_checkpoints
from .base import Framework, around, components_of, prepare, require_release, run_loop
from .lightning_state import FitData, FitProgress, RunningMetrics, loops_in
from .log_lines import LogLines, library_of
from .record import FrameworkRecord
from .training import FrameworkTraining, named, restore_early

OLDEST = (2, 2)
CHECKPOINTS_KEPT = 32  # the names of the latest ones
_UNKNOWN = "the loop of this release of Lightning is not one that hangdog knows"
_CLOCKS = frozenset(["_last_time_checked"])  # ModelCheckpoint reads a clock that starts over with the machine.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_HOOKED = {
    "run": ("loops.fit_loop", "_FitLoop"),
    "on_run_start": ("loops.fit_loop", "_FitLoop"),
    "advance": ("loops.training_epoch_loop", "_TrainingEpochLoop"),
    "__iter__": ("loops.fetchers", "_PrefetchDataFetcher"),
    "__next__": ("loops.fetchers", "_PrefetchDataFetcher"),
    "_training_step": ("loops.optimization.automatic", "_AutomaticOptimization"),
    "save_checkpoint": ("trainer.trainer", "Trainer"),
    "file_exists": ("callbacks.model_checkpoint", "ModelCheckpoint"),
}

_current: _FitCall | None = None


def _install() -> None:
    for package, fabric in _PACKAGES.items():
        hooks.after_import(package, frames.note_library)
        hooks.after_import(fabric, frames.note_library)
        hooks.after_import(package, _patch)
        hooks.after_import(f"{fabric}.strategies.launchers.subprocess_script", _hold_killer)


def _patch(package: Any) -> None:
    around(package.Trainer, "_run", functools.partial(_fit, package))
    for name in _HOOKED:
        if owner := _owner_of(name, package):
            around(owner, name, functools.partial(_dispatch, name))


def _owner_of(method: str, package: Any) -> Any:
    """Return the class of Lightning's that has this hooked method, or None in a release that lacks it."""
    module, name = _HOOKED[method]
    owner = getattr(sys.modules.get(f"{package.__name__}.{module}"), name, None)
    return owner if hasattr(owner, method) else None


def _hold_killer(module: Any) -> None:
    """Have the state saved before Lightning's rank 0 kills all ranks, as it does when one has died."""
    hooks.observe(module._ChildProcessObserver, "_terminate_all", lambda _: exit_hold.hold_failure())


def _fit(package: Any, stock: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    global _current
    if trainer.state.fn != "fit":
        return stock(trainer, model, *args, **kwargs)
    if not _owner_of("run", package):
        say(f"--resume cannot follow this training: {_UNKNOWN}")
    outer, _current = _current, _FitCall(package, trainer, model)
    if own := own_checkpoints.newer(_current.record.number):
        args, kwargs = (own, *args[1:]), {key: kwargs[key] for key in kwargs if key != "ckpt_path"}
    hooks.quietly(lightning_loggers.continue_versions, trainer, _current.record.facts.get("loggers", []))
    try:
        return stock(trainer, model, *args, **kwargs)
    finally:
        _current = outer


def _dispatch(name: str, stock: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(stock, owner, *args, **kwargs)
    is_followed = _current and (_current.is_followed or name == "run")
    return getattr(_current, name.strip("_"))(call) if is_followed else call()


class _FitCall:
    """Follows one call of `Trainer.fit`. Each method named in `_HOOKED` is given the call of Lightning's own."""

    def __init__(self, package: Any, trainer: Any, model: Any) -> None:
        self._package, self._trainer = package, trainer
        self.record = FrameworkRecord({**dict(model.hparams), "default_root_dir": trainer.default_root_dir})
        self.is_followed = False
        self._tracking: FrameworkTraining | None = None

    def run(self, stock: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if prepared := prepare(self._components):
            self._training, self._found, saved = prepared
            self._own_step = self._step()
            self._saved, is_resumed = own_checkpoints.choose(self._training, saved, self._own_step)
            self.record.begin(self._training)
            hooks.quietly(lambda: self.record.update(loggers=lightning_loggers.versions_of(trainer)))
            self._lines = LogLines(self._training, is_resumed)
            lightning_loggers.count_lines(trainer.loggers, self._lines, lambda: trainer.global_step)
            self._written_before = dict(self.record.facts.get("checkpoints", {})) if is_resumed else {}
            if self._saved:
                self._enter_saved_epoch(self._saved)
            self.is_followed = True
        try:
            return run_loop(stock, self._has_finished)
        finally:
            self.is_followed, self._tracking = False, None
            if prepared:
                lightning_loggers.count_lines([], self._lines, int)

    def _step(self) -> int:
        return int(self._trainer.global_step // len(self._trainer.optimizers))

    def _has_finished(self) -> bool:
        """Return whether the fit ran to its end or stopped early on a metric, not at `max_time` or on request."""
        trainer = self._trainer
        if trainer.should_stop:
            return any(each.stopped_epoch for each in trainer.early_stopping_callbacks)
        # A stream of unknown length may have ended at a time limit of its own.
        return bool(0 <= trainer.max_steps <= trainer.global_step or math.isfinite(trainer.num_training_batches))

    def _components(self) -> list[Component]:
        trainer = self._trainer
        require_release(self._package.__name__.partition(".")[0], OLDEST)
        if not all(_owner_of(name, self._package) for name in _HOOKED):
            raise NotImplementedError(_UNKNOWN)
        if not trainer.optimizers or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
            raise NotImplementedError("it has no optimizer")
        if type(trainer.strategy).__name__ == "DeepSpeedStrategy":
            raise NotImplementedError("Lightning's DeepSpeed strategy is not supported")
        if "dataloader_iter" in trainer.lightning_module.training_step.__code__.co_varnames[:2]:
            raise NotImplementedError("its `training_step` fetches its own batches")
        self._data, self._metrics = FitData(trainer), RunningMetrics(trainer)
        objects = {"model": trainer.lightning_module, "optimizer": list(trainer.optimizers), "data": self._data}
        objects["scheduler"] = [config.scheduler for config in trainer.lr_scheduler_configs]
        objects.update(scaler=getattr(trainer.precision_plugin, "scaler", None), _progress=FitProgress(trainer))
        return components_of({**objects, "_callback": lightning_hooks.with_state_dict(trainer, self._package)})

    def _enter_saved_epoch(self, saved: SavedState) -> None:
        """Restore the counts and the callbacks' state, which the loaders and the hooks at the start may depend on."""
        early = [each for each in self._found if each.name.startswith(("_progress", "_callback"))]
        restore_early(saved, early)
        for loop in loops_in(self._trainer.fit_loop):  # They forget any checkpoint of their own.
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False

    def on_run_start(self, call: functools.partial[Any]) -> None:
        """Begin to track the training after `on_train_start`, in which a callback may make an average of the model."""
        call()
        trainer, package = self._trainer, self._package
        given = [*self._found, self._lines, self._metrics, *lightning_hooks.components_of(trainer, package)]
        own_loggers = named(each for each in trainer.loggers if not library_of(each, "log_metrics"))
        owners = {**lightning_hooks.owners_of(trainer, package), **own_loggers}
        claimed, skipped = [trainer, *trainer.callbacks, *trainer.loggers], dict.fromkeys(owners, _CLOCKS)
        self._tracking = FrameworkTraining(self._training, given, named(trainer.callbacks), owners, claimed, skipped)
        self._tracking.notes = lambda: {"batches": dict(self._data.checksums)}
        generators.own = found.generators_in({"data": self._data.loaders})
        self._tracking.start(self._saved, self._own_step)
        resumption = self._tracking.resumption
        if resumption and resumption.awaits_update and not self._trainer.lightning_module.automatic_optimization:
            resumes.tell("what `training_step` logs after its update has another value in the step that runs again")

    def iter(self, call: functools.partial[Any]) -> Any:
        if call.args[0] is self._data.fetcher:
            hooks.quietly(self._data.begin_pass)
        if self._tracking:  # An epoch or a validation begins.
            self._tracking.is_review_due = True
        return call()

    def next(self, call: functools.partial[Any]) -> Any:
        batch = call()
        if call.args[0] is self._data.fetcher:
            hooks.quietly(self._data.check, batch)
        return batch

    def advance(self, call: functools.partial[Any]) -> Any:
        assert self._tracking
        loop, fetcher = call.args
        if self._tracking.resumption and self._data.resumed:
            self._tracking.rewind()
            self._data.catch_up(self._tracking.earlier_notes.get("batches", {}))
            self._tracking.arrive()
        self._lines.is_muted = False
        if not fetcher.done and not loop.restarting:
            hooks.quietly(self._data.before_fetch, loop.batch_progress.current.ready)
            hooks.quietly(self._tracking.begin)
            hooks.quietly(own_checkpoints.begin_step)
        return call()

    def training_step(self, call: functools.partial[Any]) -> Any:
        self._metrics.output = call()
        return self._metrics.output

    def save_checkpoint(self, call: functools.partial[Any]) -> None:
        call()
        hooks.quietly(functools.partial(self._note_checkpoint, *call.args[1:], **call.keywords))

    def _note_checkpoint(self, filepath: Any, weights_only: Any = None, *_: Any, **__: Any) -> None:
        path = str(filepath)
        names = [*self.record.facts.get("checkpoints", {}).items(), (path, self._step())]
        self.record.update(checkpoints=dict(names[-CHECKPOINTS_KEPT:]))
        self._written_before.pop(path, None)
        assert self._tracking
        self._tracking.is_review_due = True
        if not weights_only:
            own_checkpoints.written(path, self._step(), is_complete=True)

    def file_exists(self, call: functools.partial[Any]) -> Any:
        """Let ModelCheckpoint write over the file that an earlier attempt wrote at this step, and not beside it."""
        return call() and not (call.args[1:] and self._written_before.get(call.args[1]) == self._step())


FRAMEWORK = Framework(install=_install)
