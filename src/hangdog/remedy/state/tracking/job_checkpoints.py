"""Notes when the job saves its weights itself, since a restart must not send it back to an older exported state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ....probe import hooks, page, wire
from . import starting_step, steps

_WRITERS = (  # each one's module, its name, and the name of its first argument
    ("torch.serialization", "_save", "obj"),
    ("torch.serialization", "_legacy_save", "obj"),
    ("safetensors.torch", "save_file", "tensors"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "state_dict"),
)

listeners: list[Callable[[int], None]] = []  # each is given the step of a checkpoint that the job has written


def install() -> None:
    for module, name, argument in _WRITERS:
        hooks.after_import(module, functools.partial(_watch, name, argument))


def _watch(name: str, argument: str, module: Any) -> None:
    stock = getattr(module, name)

    def save(*args: Any, **kwargs: Any) -> Any:
        try:
            result = stock(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        hooks.quietly(_saved, args[0] if args else kwargs.get(argument))
        return result

    hooks.replace(module, name, save)


def _saved(content: Any) -> None:
    """Record the current step as checkpointed if the object that the job saved holds its weights."""
    if holds_weights(content, [record.sampled for record in list(steps.records.values()) if record.steps]):
        page.note(checkpoint_step=(step := page.notes.get("resumed_at", 0) + page.counters[wire.STEPS]))
        for listener in listeners:
            listener(step)


def holds_weights(content: Any, trained: list[list[Any]]) -> bool:
    """Return whether an object of the job's has tensors shaped like most of the weights in one of these lists."""
    if not trained or (isinstance(content, dict) and "hangdog" in content):
        return False
    parts = list(starting_step.nested_values(content))
    parts += [weight for part in parts if isinstance(part, torch.nn.Module) for weight in part.parameters()]
    shapes = {part.shape for part in parts if isinstance(part, torch.Tensor) and not part.is_nested}
    return any(2 * sum(weight.shape in shapes for weight in sampled) > len(sampled) for sampled in trained)
