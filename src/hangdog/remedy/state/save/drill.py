"""Keeps this rank from updating after the step of `--drill`, until the supervisor has saved and restarted the job."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ....probe import page
from ..store import DRILL
from ..tracking import steps, update_barrier


def install(tracked_step: Callable[[], int | None]) -> None:
    """Wait for the drill, if there is to be one. `tracked_step` gives the steps of a training that was handed over."""
    if not (text := os.environ.get(DRILL, "").strip()).isdecimal():
        return

    def after_update(optimizer: Any) -> None:
        record, step = steps.records[optimizer], tracked_step()
        if step is None:
            step = (record.count.before() or 0) + record.steps
        if step == int(text) and "drill" not in page.notes:
            update_barrier.close()
            page.note(drill=step)

    steps.listeners.append(after_update)
