"""Checks that a process stays between two optimizer updates while its tensors are read."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

from ....probe import page, wire
from ..errors import CannotSave
from . import nccl_abort, steps, weight_checks

IN_A_GRAPH = "its optimizer runs in a CUDA graph, whose steps cannot be told apart"
LEAST_PATIENCE_S, MOST_PATIENCE_S, PATIENCE_STEPS = 2.0, 20.0, 3
POLL_S = 0.01


class DeviceMoved(CannotSave):
    """Raised when an update has begun or ended while the state was being read. Another try may succeed."""


def await_device(records: Iterable[steps.OptimizerRecord], queued: Callable[[], int]) -> bool:
    """Wait for the GPU to do the `queued` work, for as long as that shrinks at about the training's pace.

    Return whether it has. What stays is taken to be stuck, as behind a collective that a dead rank will never join.
    """
    step_s = max((record.seconds_per_step for record in records), default=0.0)
    left, changed_at = queued(), time.monotonic()
    while left:
        time.sleep(POLL_S)
        waited_s = time.monotonic() - changed_at
        if (now := queued()) != left:
            left, changed_at, step_s = now, time.monotonic(), max(step_s, waited_s)
        elif waited_s > min(max(PATIENCE_STEPS * step_s, LEAST_PATIENCE_S), MOST_PATIENCE_S):
            return False
    return True


class BetweenUpdates:
    """A check that no optimizer steps while tensors are saved. Creating one raises CannotSave in mid-step."""

    def __init__(self, records: dict[Any, steps.OptimizerRecord], expected: list[steps.OptimizerRecord]) -> None:
        """Record how far the optimizers in `records` have stepped. `expected` also has those yet to take a step."""
        self._records = records
        if any(record.captured for record in records.values()):
            raise CannotSave(IN_A_GRAPH)
        self._began_at = self._position()
        waiting = [queued for record in records.values() if (queued := record.next_on_device())]
        self.is_behind = bool(waiting)  # The GPU has not begun an update that Python has.
        self.ahead = sum(record.steps_ahead() for record in records.values())  # Python has finished so many of those.
        if any(record.queued_steps for record in records.values()):
            page.note(queued_at_save=(page.counters[wire.STEPS], self.ahead))
        self._check_not_torn(waiting, expected)

    def _check_not_torn(self, waiting: list[steps.QueuedStep], expected: list[steps.OptimizerRecord]) -> None:
        reason = "it is in the middle of an optimizer step, so the state is torn"
        if any(queued.begun.query() for queued in waiting):
            raise DeviceMoved(reason)
        if any(record.updating and not record.next_on_device() for record in self._records.values()):
            raise DeviceMoved(reason)
        if min(waiting, key=lambda queued: queued.tick).is_mid_round if waiting else steps.is_mid_round(expected):
            raise DeviceMoved("only some of its optimizers have taken this step, so the state is torn")

    def _position(self) -> list[tuple[int, bool, int]]:
        return [(record.steps, record.updating, record.unpassed_fences()) for record in self._records.values()]

    def check_unchanged(self) -> list[str]:
        """Raise CannotSave if the job has trained on or swapped its weights. Otherwise return caveats about them."""
        nccl_abort.check_not_released()
        try:
            return weight_checks.caveats(self._records)
        finally:  # An update would explain any other failure.
            if self._position() != self._began_at:
                raise DeviceMoved("it trained on while its state was being copied")
