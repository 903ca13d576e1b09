"""Keeps a framework from logging a line twice when a resume does some steps again.

A line's position is its step, and its number within that step. The position of the last line that was logged is kept
in a file, since a killed job goes back to a state that is older than that line.
"""

from __future__ import annotations

import json
import os
from typing import Any

from ....probe import hooks
from ..components.kinds import Component
from ..store import states
from ..tracking import frames, identity

WIDTH = 48  # Each position overwrites the whole of the last one.


def library_of(logger: Any, method: str) -> type | None:
    """Return the library's class that logs for this logger or callback, or None if only the job's own code does.

    The job's own are given every line again, since their attributes go back and their files take no line twice.
    """
    kinds = (kind for kind in type(logger).__mro__ if kind.__name__ not in ("Logger", "TrainerCallback"))
    return next((kind for kind in kinds if method in vars(kind) and not frames.is_jobs_class(kind)), None)


class LogLines(Component):
    """Counts the lines that the training logs, and tells which of them an earlier attempt has logged."""

    def __init__(self, training: identity.TrainingIdentity, is_resumed: bool) -> None:
        super().__init__("_log_lines")
        self._path = states.framework_file(identity.states_folder(), training.number, "line")
        self._is_writer = training.rank == 0
        self._position = self._logged = [0, 0]
        self.is_muted = is_resumed  # The hooks that lead up to the first step have run before.
        if is_resumed:
            # A logger may communicate, so all ranks must leave out the same lines.
            own = hooks.attempt(states.read_json, self._path) or self._logged
            self._logged = json.loads(identity.agreed(f"{training.token}/line", json.dumps(own)))
        else:
            hooks.quietly(self.note_logged)

    def is_repeated(self, step: int) -> bool:
        """Count a line that is about to be logged at this step, and return whether it has been logged before."""
        if not self.is_muted:
            self._position = [step, self._position[1] + 1 if self._position[0] == step else 1]
        return self.is_muted or self._position <= self._logged

    def note_logged(self) -> None:
        """Record that the line which was counted last has reached the loggers."""
        if self._is_writer:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(json.dumps(self._position).ljust(WIDTH))

    def capture(self) -> Any:
        return self._position

    def restore(self, captured: Any) -> None:
        self._position = captured
