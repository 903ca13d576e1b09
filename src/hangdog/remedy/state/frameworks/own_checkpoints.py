"""Remembers the last checkpoint that a framework wrote in this run, for when it is newer than any state of ours."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .. import tracked
from ..store import states
from ..tensors import replicas
from ..tracking import identity, steps

_unconfirmed: list[tuple[Path, dict[str, Any]]] = []


def written(path: Any, step: int) -> None:
    """Remember that a framework has written its own checkpoint of this step.

    It goes on record only after the next update, by when the other ranks have written their files too.
    """
    if tracked.current and replicas.rank_and_world()[0] == 0:
        note = states.checkpoint_note(identity.states_folder(), tracked.current.identity.number)
        _unconfirmed[:] = [(note, {"path": os.path.abspath(path), "step": step})]
        if _confirm not in steps.listeners:
            steps.listeners.append(_confirm)


def _confirm(_optimizer: Any) -> None:
    if _unconfirmed:
        path, checkpoint = _unconfirmed.pop()
        path.parent.mkdir(0o700, exist_ok=True)
        states.write_json(path, checkpoint)


def newer(training: int | None) -> str | None:
    """Return the path of Lightning's or the Trainer's checkpoint for the job's nth training, if newer than ours."""
    if training is None:
        return None
    root = identity.states_folder()
    checkpoint = next(map(states.read_json, states.checkpoint_notes(root, training)), None)
    ours = max((manifest["step"] for _, manifest in states.complete(root, training)), default=0)
    return (
        checkpoint["path"] if checkpoint and checkpoint["step"] > ours and os.path.exists(checkpoint["path"]) else None
    )
