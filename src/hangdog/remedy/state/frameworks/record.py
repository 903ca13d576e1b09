"""Keeps on disk the few facts of a framework's training that a later attempt needs before it can load a state."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....probe import hooks
from ..load import recognition
from ..store import states
from ..tracking import identity


class FrameworkRecord:
    """Holds a training's facts that outlive an attempt, such as its loggers' versions."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Recognise the training that is being set up with these settings, and read its facts if it can be resumed."""
        self.facts: dict[str, Any] = {}
        self.number = hooks.quietly(recognition.enter, settings)  # of the earlier training that this goes on with
        self._path: Path | None = None  # on the rank that writes
        if self.number is not None:
            hooks.quietly(self._read, identity.states_folder(), self.number)

    def _read(self, root: Path, number: int) -> None:
        if states.complete(root, number) or states.checkpoint_notes(root, number):
            self.facts = states.read_json(states.framework_file(root, number, "json")) or {}

    def begin(self, training: identity.TrainingIdentity) -> None:
        if training.number != self.number:
            self.facts = {}
        if training.rank == 0:
            self._path = states.framework_file(identity.states_folder(), training.number, "json")

    def update(self, **facts: Any) -> None:
        self.facts.update(facts)
        if self._path:
            states.write_json(self._path, self.facts)
