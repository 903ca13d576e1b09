"""Resumes the Hugging Face Trainer, with no edit to the job.

The Trainer is told its step, and left to believe that it has skipped the finished batches itself.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

from ....probe import hooks
from ...notices import say
from .. import tracked
from ..components import data_position
from ..components.kinds import Component, StateEntry, StateSource
from ..load import recognition, saved_state
from ..tracking import identity
from . import own_checkpoints
from .base import Framework, around, components_of, prepare, run_loop

_METHODS = ("train", "_init_training_state", "_prepare_for_training", "_run_epoch", "_save_checkpoint")
_STATE = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
_NAME = "trainer"


def _install() -> None:
    hooks.after_import("transformers.trainer", _patch)


def _patch(module: Any) -> None:
    trainer = module.Trainer
    if not all(hasattr(trainer, name) for name in (*_METHODS, "get_resumed_dataloader")):
        unknown = "--resume cannot follow this version of the Trainer: load HANGDOG_RESUME_FROM in the script"
        hooks.observe(trainer, "train", lambda *_: say(unknown))
        return
    for name, wrapper in zip(_METHODS, (_train, _init_state, _prepare, _run_epoch, _save_checkpoint)):
        around(trainer, name, wrapper)


def _train(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if own := own_checkpoints.newer(recognition.enter({})):
        args, kwargs = (own, *args[1:]), {key: kwargs[key] for key in kwargs if key != "resume_from_checkpoint"}
    return run_loop(lambda: stock(trainer, *args, **kwargs), lambda: _has_finished(trainer))


def _has_finished(trainer: Any) -> bool:
    """Return whether the Hugging Face Trainer reached `max_steps` or stopped early for lack of improvement."""
    stoppers = [each for each in trainer.callback_handler.callbacks if hasattr(each, "early_stopping_patience")]
    is_stale = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return is_stale or bool(trainer.state.global_step >= trainer.state.max_steps)


def _save_checkpoint(
    stock: Callable[..., Any], trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    stock(trainer, model, trial, *args, **kwargs)
    step = trainer.state.global_step
    if not trainer.args.save_only_model:
        path = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{step}")
        hooks.quietly(own_checkpoints.written, path, step)


def _init_state(stock: Callable[..., Any], trainer: Any, most: int, per_epoch: int, *args: Any, **kwargs: Any) -> Any:
    """Run the Trainer's state set-up, `stock`, and return the (epochs, batches) done by the newest checkpoint."""
    done = stock(trainer, most, per_epoch, *args, **kwargs)
    found = trainer._hangdog_found = prepare(list)
    saved = found and found[2]
    if not saved or saved.step < trainer.state.global_step:
        return done
    progress = saved.captured(saved.own["start"]).get(_NAME)
    if not progress:
        raise saved.mismatch("it was not saved from a Trainer")
    return progress["place"]


def _prepare(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    model, loader = prepared = stock(trainer, *args, **kwargs)
    if found := vars(trainer).pop("_hangdog_found", None):
        try:
            _follow(trainer, model, loader, found[0], found[2])
        except NotImplementedError as error:
            say(f"--resume cannot follow this training: {error}")
    return prepared


def _follow(
    trainer: Any, model: Any, loader: Any, training: identity.TrainingIdentity, saved: saved_state.SavedState | None
) -> None:
    objects = {"model": model, "loader": loader, "scaler": getattr(trainer.accelerator, "scaler", None)}
    if not trainer.is_deepspeed_enabled:
        objects["optimizer"] = trainer.optimizer
    objects["scheduler"] = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    objects.update({_NAME: _Progress(trainer), "_loss": _Loss(trainer)})
    found = components_of(objects)
    tracking = tracked.TrackedTraining(training, found, has_loader=True)
    next(component for component in found if isinstance(component, data_position.DataPosition)).listener = tracking
    tracking.start(saved, trainer.state.global_step)


def _run_epoch(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (tracking := tracked.current):
        return stock(trainer, *args, **kwargs)
    call = inspect.signature(stock).bind(trainer, *args, **kwargs)
    given = call.arguments
    progress = next(component for component in tracking.components if isinstance(component, _Progress))
    is_first = given["epoch"] == given["epochs_trained"]
    progress.enter(given["epoch"], given["steps_trained_in_current_epoch"] if is_first else 0)
    if not (is_first and tracking.resumption):
        return stock(trainer, *args, **kwargs)
    tracking.resumption.rewind()
    given["resume_from_checkpoint"] = "hangdog"
    vars(trainer).update(get_resumed_dataloader=lambda loader, _: loader, _load_rng_state=lambda _: None)
    try:
        return stock(*call.args, **call.kwargs)
    finally:
        del trainer.get_resumed_dataloader, trainer._load_rng_state


class _Progress(Component):
    """Saves the Trainer's step, epoch, best metric, log history and the state of its callbacks."""

    is_alike_everywhere = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(_NAME)
        self._trainer = trainer
        self._epoch = self._step_at_start = 0
        self._history: list[Any] = []

    def enter(self, epoch: int, batches_done: int) -> None:
        steps_done = batches_done // self._trainer.args.gradient_accumulation_steps
        self._epoch, self._step_at_start = epoch, self._trainer.state.global_step - steps_done

    def signature(self) -> dict[str, str]:
        return {"gradient_accumulation_steps": str(self._trainer.args.gradient_accumulation_steps)}

    def _callbacks(self) -> dict[str, Any]:
        return {type(each).__name__: each for each in self._trainer.callback_handler.callbacks if _exports_state(each)}

    def capture(self) -> Any:
        trainer, state = self._trainer, self._trainer.state
        batches = (state.global_step - self._step_at_start) * trainer.args.gradient_accumulation_steps
        return {
            "place": (self._epoch, batches),
            "state": {key: getattr(state, key) for key in (*_STATE, *_BEST)},
            "totals": {key: getattr(trainer, key) for key in _TOTALS if hasattr(trainer, key)},
            "logged": len(state.log_history),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
        }

    def restore(self, captured: Any) -> None:
        vars(self._trainer.state).update(captured["state"], log_history=self._history[: captured["logged"]])
        vars(self._trainer).update(captured["totals"])
        for name, callback in self._callbacks().items():
            vars(callback).update(captured["callbacks"].get(name, {}))

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        yield StateEntry(f"{_NAME}.log_history", list(self._trainer.state.log_history))

    def load(self, saved: StateSource) -> None:
        self._history = saved.value(f"{_NAME}.log_history", [])


def _exports_state(callback: Any) -> bool:
    return any(kind.__name__ == "ExportableState" for kind in type(callback).__mro__)


class _Loss(Component):
    """Saves the Hugging Face Trainer's running loss sum, so that a step which is run again logs the same loss."""

    changes_in_update = True

    def __init__(self, trainer: Any) -> None:
        super().__init__("_loss")
        self._trainer = trainer

    def capture(self) -> Any:
        return getattr(self._trainer, "_tr_loss", None)

    def restore(self, captured: Any) -> None:
        if hasattr(self._trainer, "_tr_loss"):
            self._trainer._tr_loss.copy_(captured)


FRAMEWORK = Framework(install=_install)
