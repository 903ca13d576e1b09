"""Resumes the Hugging Face Trainer and its subclasses, with no edit to the job.

The training is followed through the Trainer's callback events. When the Trainer resumes by itself, it reads the files
of a checkpoint and then sets three variables of its loop, which say how many epochs and batches are done. A saved state
has no such files, so those variables are set directly, and the Trainer goes on as after a checkpoint of its own.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ....probe import hooks, variables
from ...notices import say
from .. import tracked
from ..components import generators
from ..components.data_position import DataPosition
from ..components.found import generators_in
from ..components.kinds import Component
from ..tracking import frames, resumes
from . import own_checkpoints
from .base import Framework, around, components_of, prepare, require_release, run_loop
from .log_lines import LogLines, library_of
from .record import FrameworkRecord
from .training import FrameworkTraining, named, restore_early
from .transformers_state import TrainerProgress, TrainerRunningLoss, frame_with

OLDEST = (4, 57)
_LOOP_VARIABLES = ("epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint")

_current: _TrainCall | None = None


def _install() -> None:
    for package in ("transformers", "accelerate"):
        hooks.after_import(package, frames.note_library)
    hooks.after_import("transformers.trainer", _patch)


def _patch(module: Any) -> None:
    around(module.Trainer, "train", _train)
    around(module.CallbackHandler, "call_event", _call_event)


def _train(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    global _current
    outer, _current = _current, _TrainCall(trainer)
    if own := own_checkpoints.newer(_current.record.number):
        args, kwargs = (own, *args[1:]), {key: kwargs[key] for key in kwargs if key != "resume_from_checkpoint"}
    try:
        with _current.overrides:
            return run_loop(lambda: stock(trainer, *args, **kwargs), lambda: _has_finished(trainer))
    finally:
        _current = outer


def _has_finished(trainer: Any) -> bool:
    """Return whether the Hugging Face Trainer reached `max_steps` or stopped early for lack of improvement."""
    stoppers = [each for each in trainer.callback_handler.callbacks if hasattr(each, "early_stopping_patience")]
    is_stale = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return is_stale or bool(trainer.state.global_step >= trainer.state.max_steps)


def _names_used_by(kind: type) -> frozenset[str]:
    """Return the names in the methods of a class, among them every attribute that it sets."""
    methods = (inspect.unwrap(getattr(each, "fset", None) or each) for each in vars(kind).values())
    return frozenset(name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names)


def _follow_collator(trainer: Any) -> None:
    """Save the collator's generators too. The Trainer hides it in a wrapper, and its own make theirs at first use."""
    collator = trainer.data_collator
    is_seeded = getattr(collator, "seed", None) is not None and (collator.seed or hasattr(collator, "_generator_pid"))
    is_lazy = hasattr(collator, "create_rng") and collator.generator is None
    if is_seeded and is_lazy and not trainer.args.dataloader_num_workers:
        collator.create_rng()
    generators.own.update(generators_in({"collator": collator}))


def _call_event(stock: Callable[..., Any], handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
    callbacks = functools.partial(stock, handler, event, *args, **kwargs)
    if not _current or handler is not _current.trainer.callback_handler:
        if event == "on_train_begin" and not tracked.current:
            say("--resume cannot follow this training: its Trainer has a `train` of its own")
        return callbacks()
    is_followed = event == "on_train_begin" or (tracked.current and tracked.current is _current.tracking)
    return getattr(_current, event)(callbacks) if is_followed and hasattr(_current, event) else callbacks()


class _TrainCall:
    """Follows one call of `Trainer.train`. Each `on_` method is given the call of the job's callbacks for its event."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, args = trainer, trainer.args
        self.record = FrameworkRecord(vars(args))
        self.tracking: FrameworkTraining | None = None
        self.overrides = contextlib.ExitStack()  # They last until the first step begins.

    def on_train_begin(self, callbacks: functools.partial[Any]) -> Any:
        if not (prepared := prepare(self._components)):
            return callbacks()
        training, found, saved = prepared
        step, self._is_first_epoch = self.trainer.state.global_step, True
        saved, is_resumed = own_checkpoints.choose(training, saved, step)
        self.record.begin(training)
        if saved:
            restore_early(saved, [self._progress])  # Callbacks expect to see the step.
        control = callbacks()
        self._lines = LogLines(training, is_resumed)
        skipped = {"trainer": _names_used_by(sys.modules["transformers.trainer"].Trainer)}
        self.tracking = FrameworkTraining(training, [*found, self._lines], *self._objects(), skipped)
        hooks.quietly(_follow_collator, self.trainer)
        if training.rank == 0 and training.world > 1:
            self.tracking.notes = lambda: {"log_history": list(self.trainer.state.log_history)}
        self._position = next(each for each in found if isinstance(each, DataPosition))
        self._position.listener = self.tracking
        self.tracking.start(saved, step)
        self._hook_skipping()
        if resumption := self.tracking.resumption:
            frames.assign(self._loop, dict(zip(_LOOP_VARIABLES, (*self._progress.place, "hangdog"))))
            if self._progress.is_resized:
                self._progress.fit_length(self._loop, self._loader)
            self._override(vars(self.trainer), "_load_rng_state", lambda _: None)
            self._override(vars(self.trainer.args), "ignore_data_skip", False)
            if resumption.awaits_update and self.trainer.is_deepspeed_enabled:
                resumes.tell("the step that runs again adds another value to the logged loss")
        if is_resumed:
            self._override(vars(self.trainer.args), "eval_on_start", False)
        return control

    def _components(self) -> list[Component]:
        trainer = self.trainer
        require_release("transformers", OLDEST)
        loop = frame_with(*_LOOP_VARIABLES, "epoch", "train_dataloader")
        if not (loop and hasattr(trainer, "_load_rng_state") and self._skipping(loop)):
            raise NotImplementedError("the loop of its Trainer is not one that hangdog knows")
        self._loop, self._loader = loop, variables.of_frame(loop)["train_dataloader"]
        self._progress = TrainerProgress(trainer)
        objects = {"model": trainer.model_wrapped, "loader": self._loader}
        objects["scaler"] = getattr(trainer.accelerator, "scaler", None)
        if not trainer.is_deepspeed_enabled:
            objects["optimizer"] = trainer.optimizer
        objects["scheduler"] = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        return components_of({**objects, "trainer": self._progress, "_loss": TrainerRunningLoss(trainer, loop)})

    def _objects(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """Return the callbacks and the other objects of which `FrameworkTraining` saves what they hold."""
        trainer, everyone = self.trainer, self.trainer.callback_handler.callbacks
        callbacks = named(each for each in everyone if not type(each).__module__.startswith("transformers."))
        # One that extends a logger of a library has a session that each attempt makes anew.
        owners = {name: each for name, each in callbacks.items() if not library_of(each, "on_log")}
        return callbacks, {**owners, "trainer": trainer}, [trainer.args, *everyone]

    def _override(self, names: dict[str, Any], name: str, value: Any) -> None:
        if name in names:
            self.overrides.callback(names.__setitem__, name, names[name])
        else:
            self.overrides.callback(names.pop, name)
        names[name] = value

    def _skipping(self, loop: FrameType) -> tuple[dict[str, Any], str, Any] | None:
        """Return the namespace, name and value of the function with which the Trainer skips finished batches."""
        if hook := getattr(self.trainer, "get_resumed_dataloader", None):
            return vars(self.trainer), "get_resumed_dataloader", hook
        function = loop.f_globals.get("skip_first_batches")
        return function and (loop.f_globals, "skip_first_batches", function)

    def _hook_skipping(self) -> None:
        """Leave the skipping to our replay. After a checkpoint of the Trainer's, follow the loader that it makes."""
        skipping = self._skipping(self._loop)
        assert skipping
        names, name, stock = skipping

        def skip(loader: Any, batches: int) -> Any:
            if not (self.tracking and self.tracking.resumption):
                self._progress.skipped = batches
            return self._follow(stock(loader, self._progress.skipped) if self._progress.skipped else loader)

        self._override(names, name, skip)

    def _follow(self, loader: Any) -> Any:
        self._position.stop_tracking()
        self._position.loader = loader
        self._position.start_tracking()
        return loader

    def on_epoch_begin(self, callbacks: functools.partial[Any]) -> Any:
        assert self.tracking
        loop = variables.of_frame(self._loop)
        is_first, self._is_first_epoch = self._is_first_epoch, False
        self._progress.enter(loop["epoch"], loop["steps_trained_in_current_epoch"] if is_first else 0)
        self._follow(self._loader)
        control = callbacks()
        self.tracking.is_review_due = True
        if is_first:
            self.tracking.rewind()
        return control

    def on_evaluate(self, callbacks: functools.partial[Any]) -> Any:
        assert self.tracking
        self.tracking.is_review_due = True
        return callbacks()

    def on_step_begin(self, callbacks: functools.partial[Any]) -> Any:
        self.overrides.close()
        self._lines.is_muted = False
        hooks.quietly(own_checkpoints.begin_step)
        return callbacks()

    def on_save(self, callbacks: functools.partial[Any]) -> Any:
        hooks.quietly(self._note_checkpoint)
        return self.on_evaluate(callbacks)

    def _note_checkpoint(self) -> None:
        args, step = self.trainer.args, self.trainer.state.global_step
        if not args.save_only_model:
            folder = self.trainer._get_output_dir(variables.of_frame(self._loop)["trial"])
            own_checkpoints.written(os.path.join(folder, f"checkpoint-{step}"), step, is_complete=args.world_size == 1)

    def on_log(self, callbacks: functools.partial[Any]) -> Any:
        """Give a line that was logged before only to the job's own callbacks, whose state has gone back too."""
        if not self._lines.is_repeated(self.trainer.state.global_step):
            control = callbacks()
            hooks.quietly(self._lines.note_logged)
            return control
        hooks.quietly(self._progress.recall_line, callbacks.keywords["logs"])
        handler = self.trainer.callback_handler
        everyone, handler.callbacks = handler.callbacks, [c for c in handler.callbacks if not library_of(c, "on_log")]
        try:
            return callbacks()
        finally:
            handler.callbacks = everyone


FRAMEWORK = Framework(install=_install)
