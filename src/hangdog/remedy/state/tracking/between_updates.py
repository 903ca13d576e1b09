"""Checks that a process stays between two optimizer updates while its tensors are read."""

from __future__ import annotations

from typing import Any

from ..errors import CannotSave
from . import steps, weight_checks


class BetweenUpdates:
    """A check that no optimizer steps while tensors are saved. Creating one raises CannotSave in mid-step."""

    def __init__(self, records: dict[Any, steps.OptimizerRecord], expected: list[steps.OptimizerRecord]) -> None:
        """Record how far the optimizers in `records` have stepped. `expected` also has those yet to take a step."""
        self._records = records
        self._began_at = self._position()
        self.ahead = self._steps_ahead()  # how many steps Python has finished that the device has not begun
        if steps.is_mid_round(expected):
            raise CannotSave("only some of its optimizers have taken this step, so the state is torn")

    def _position(self) -> list[tuple[int, bool, int]]:
        return [(record.steps, record.updating, len(record.unfinished())) for record in self._records.values()]

    def check_unchanged(self) -> list[str]:
        """Raise CannotSave if the job has trained on or swapped its weights. Otherwise return caveats about them."""
        if self._position() != self._began_at:
            raise CannotSave("it trained on while its state was being copied")
        return weight_checks.caveats(self._records, self.ahead)

    def _steps_ahead(self) -> int:
        counts = set()
        for record in self._records.values():
            if record.captured:
                raise CannotSave("its optimizer runs in a CUDA graph, whose steps cannot be told apart")
            unfinished = record.unfinished()
            untouched = bool(unfinished) and not unfinished[0].begun.query()
            queued = [queued_step for queued_step in unfinished if queued_step.ended is not None]
            if (queued or record.updating) and not untouched:
                raise CannotSave("it is in the middle of an optimizer step, so the state is torn")
            counts.add(len(queued))
        if len(counts) > 1:
            raise CannotSave("the GPU has taken this step for only some of the optimizers, so the state is torn")
        return counts.pop()
