"""Saves what the Hugging Face Trainer keeps beside its model and optimizer: its counters, logs and running loss."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ....probe import variables
from ..components.kinds import Component, StateEntry, StateSource
from ..tracking import frames
from .training import AT_SAVE

_STATE = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


def frame_with(*names: str) -> FrameType | None:
    """Return the innermost frame of this thread whose function has all these variables."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not all(name in frame.f_code.co_varnames + frame.f_code.co_cellvars for name in names):
        frame = frame.f_back
    return frame


class TrainerProgress(Component):
    """Saves the Trainer's step, epoch, best metric, log history and the state that its callbacks export."""

    is_alike_everywhere = True

    def __init__(self, trainer: Any) -> None:
        super().__init__("trainer")
        self._trainer = trainer
        self._epoch = self._step_at_start = 0
        self._history: list[Any] | None = None
        self.place = (0, 0)  # the epochs and batches that were done in the state that was restored
        self.skipped = 0  # batches that the Trainer's own resuming has taken out of this epoch's loader
        self.is_resized = False  # Some of its steps were taken by another number of ranks.
        exporting = sys.modules["transformers.trainer_callback"].ExportableState
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = {type(each).__name__: each for each in callbacks if isinstance(each, exporting)}

    def enter(self, epoch: int, batches_done: int) -> None:
        steps_done = batches_done // self._trainer.args.gradient_accumulation_steps
        self._epoch, self._step_at_start, self.skipped = epoch, self._trainer.state.global_step - steps_done, 0

    def fit_length(self, loop: FrameType, loader: Any) -> None:
        """Keep the length that the job has asked for, in epochs or in steps, although an epoch has other steps now."""
        trainer, (epochs, batches) = self._trainer, self.place
        state, together = trainer.state, trainer.args.gradient_accumulation_steps
        if trainer.args.max_steps > 0:
            frames.assign(loop, {"num_train_epochs": sys.maxsize})
            return
        state.max_steps += state.global_step - epochs * -(-len(loader) // together) - batches // together
        for schedule in getattr(getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler), "lr_lambdas", ()):
            if "num_training_steps" in getattr(schedule, "keywords", ()):
                schedule.keywords["num_training_steps"] = state.max_steps

    def signature(self) -> dict[str, str]:
        return {"gradient_accumulation_steps": str(self._trainer.args.gradient_accumulation_steps)}

    def capture(self) -> Any:
        trainer, state = self._trainer, self._trainer.state
        batches = (state.global_step - self._step_at_start) * trainer.args.gradient_accumulation_steps
        return {
            "place": (self._epoch, batches),
            "skipped": self.skipped,
            "is_resized": self.is_resized,
            "state": {key: getattr(state, key) for key in (*_STATE, *_BEST)},
            "totals": {key: getattr(trainer, key) for key in _TOTALS if hasattr(trainer, key)},
            "logged": len(state.log_history),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks.items()},
        }

    def restore(self, captured: Any) -> None:
        self.place, self.skipped = captured["place"], captured.get("skipped", 0)
        self.is_resized = captured.get("is_resized", False)
        vars(self._trainer.state).update(captured["state"])
        if self._history is not None:
            self._trainer.state.log_history = self._history[: captured["logged"]]
        vars(self._trainer).update(captured["totals"])
        for name, callback in self._callbacks.items():
            vars(callback).update(captured["callbacks"].get(name, {}))

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        yield StateEntry("trainer.log_history", list(self._trainer.state.log_history))

    def load(self, saved: StateSource) -> None:
        # A subclass may log a rank's own values, so rank 0, which writes the history to checkpoints, keeps its own.
        notes = saved.value(AT_SAVE, []) if saved.has(AT_SAVE) else {}
        self._history = notes.get("log_history") or saved.value("trainer.log_history", [])

    def recall_line(self, logs: dict[str, Any]) -> None:
        """Give the line that is being logged again the values that it had, such as the time that an evaluation took."""
        history = self._trainer.state.log_history
        for earlier in (self._history or [])[len(history) - 1 : len(history)]:
            if earlier.keys() == history[-1].keys() and earlier["step"] == history[-1]["step"]:
                history[-1] = earlier
                logs.update({key: earlier[key] for key in logs})


class TrainerRunningLoss(Component):
    """Saves the Trainer's sum of losses and its gradient norm, so that a step which runs again logs the same values."""

    changes_in_update = True

    def __init__(self, trainer: Any, loop: FrameType) -> None:
        super().__init__("_loss")
        self._trainer, self._loop = trainer, loop

    def _sum(self) -> Any:
        own = getattr(self._trainer, "_tr_loss", None)  # Before 5.3 it is a variable of the loop.
        return variables.of_frame(self._loop)["tr_loss"] if own is None else own

    def capture(self) -> Any:
        epoch = frame_with("grad_norm", "batch_samples")
        norm: Any = epoch and variables.of_frame(epoch).get("grad_norm")
        return self._sum(), norm.to_local() if hasattr(norm, "to_local") else norm

    def restore(self, captured: Any) -> None:
        total, norm = captured if isinstance(captured, tuple) else (captured, None)  # Format 2 has only the sum.
        self._sum().copy_(total)
        if norm is not None and (epoch := frame_with("grad_norm", "batch_samples")):
            frames.assign(epoch, {"grad_norm": norm})
