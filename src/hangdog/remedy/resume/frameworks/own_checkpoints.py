"""Remembers the last checkpoint that a framework wrote in this run, for when it is newer than any state of ours."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...rescue import steps
from ...store import states
from .. import replicas, session

_unconfirmed: list[tuple[Path, dict[str, Any]]] = []


def _note(root: Path, training: int) -> Path:
    return root / f"checkpoint-{training}.json"


def written(path: Any, step: int) -> None:
    """It is noted only after the next update, by when the other ranks have written their files too."""
    if session.current and replicas.rank_and_world()[0] == 0:
        training = session.current.training
        _unconfirmed[:] = [(_note(training.root, training.number), {"path": os.path.abspath(path), "step": step})]
        if _confirm not in steps.listeners:
            steps.listeners.append(_confirm)


def _confirm(_optimizer: Any) -> None:
    if _unconfirmed:
        path, checkpoint = _unconfirmed.pop()
        path.parent.mkdir(0o700, exist_ok=True)
        states.write_json(path, checkpoint)


def newer(training: int) -> str | None:
    root = Path(os.environ[states.VARIABLE])
    checkpoint = states.read_json(_note(root, training))
    ours = max((manifest["step"] for _, manifest in states.whole(root, training)), default=0)
    return (
        checkpoint["path"] if checkpoint and checkpoint["step"] > ours and os.path.exists(checkpoint["path"]) else None
    )
