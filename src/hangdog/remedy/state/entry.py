"""Connects the saving of state to the job: it installs the hooks, answers the supervisor, and serves `resume()`."""

from __future__ import annotations

import os
from typing import Any

from ...probe import hooks, server
from . import frameworks, tracked
from .components import by_type, data_position, found
from .frameworks import base
from .hand_written import job_logs, tensorboard
from .hand_written.training import HandWrittenLoop
from .load import first_step, rescued_file
from .save import discovered, drill, export, writer
from .store import exports, states
from .tensors import replicas
from .tracking import exit_hold, frames, job_checkpoints, nccl_abort, steps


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
    for module in (replicas, data_position, tracked, job_logs, tensorboard):
        hooks.quietly(module.install)
    for framework in frameworks.FRAMEWORKS:
        hooks.quietly(framework.install)


def resume(objects: dict[str, Any]) -> int:
    """Load the newest state into a hand-written loop's objects, begin to track them, and return the steps finished."""
    objects, things = base.unwrapped(objects), dict[str, Any]()
    if os.environ.get(states.VARIABLE) or os.environ.get(exports.VARIABLE):
        frames.adopt_caller()
        things = hooks.quietly(found.things_of, objects, lambda each: base.unwrapped({"it": each})["it"]) or {}
        objects = {name: each for name, each in objects.items() if not by_type.is_plain(name, each)}
        objects = {**base.unwrapped(found.essentials(objects, things)), **objects}
    prepared = base.prepare(lambda: base.components_of(objects))
    if not prepared:
        hooks.quietly(rescued_file.recognise, objects)
        return rescued_file.load(objects)
    identity, components, saved = prepared
    training = HandWrittenLoop(identity, components, objects, things)
    return training.start(saved, None if saved else rescued_file.load(objects) or None)
