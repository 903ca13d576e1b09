"""Connects the saving of state to the job: it installs the hooks, answers the supervisor, and serves `resume()`."""

from __future__ import annotations

from typing import Any

from ...probe import hooks, server
from . import frameworks, tracked
from .components import data_position
from .frameworks import base
from .load import first_step, rescued_file
from .save import discovered, drill, export, writer
from .tensors import replicas
from .tracking import exit_hold, job_checkpoints, nccl_abort, steps


def install_saving() -> None:
    """Hook optimizer steps and process exit, and handle the supervisor's requests to save, as `--rescue` needs."""
    for module in (steps, job_checkpoints, first_step, discovered, exit_hold, nccl_abort):
        module.install()
    drill.install(lambda: tracked.current.step if tracked.current else None)
    server.handlers["save"] = lambda request: writer.answer(tracked.current or discovered.training, request)
    server.handlers["save_frozen"] = writer.answer_for_frozen
    server.handlers["export"] = export.answer


def install_resuming() -> None:
    """Add the hooks with which `--resume` tracks a training exactly, in a hand-written loop or under a framework."""
    for module in (replicas, data_position, tracked):
        hooks.quietly(module.install)
    for framework in frameworks.FRAMEWORKS:
        hooks.quietly(framework.install)


def resume(objects: dict[str, Any]) -> int:
    """Load the newest state into a hand-written loop's objects, begin to track them, and return the steps finished."""
    objects = base.unwrapped(objects)
    prepared = base.prepare(lambda: base.components_of(objects))
    if not prepared:
        hooks.quietly(rescued_file.recognise, objects)
        return rescued_file.load(objects)
    identity, components, saved = prepared
    loaders = [each for each in components if isinstance(each, data_position.DataPosition)]
    training = tracked.TrackedTraining(identity, components, has_loader=bool(loaders), is_hand_written=True)
    if loaders:
        next((each for each in loaders if each.name == "loader"), loaders[0]).listener = training
    return training.start(saved, None if saved else rescued_file.load(objects) or None)
