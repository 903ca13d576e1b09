"""Tells where a step begins in a loop that has no loader, by the line at which the loop stands."""

from __future__ import annotations

import _thread
import sys
import traceback
from types import FrameType
from typing import Any

from ....probe import page, wire
from ..components import generators, kinds
from ..store.journal import BEGIN
from ..tensors import packing
from . import captures


class UpdateSite:
    """Remembers the stack at which the latest `optimizer.step()` ended, and whether the job has evaluated since."""

    def __init__(self) -> None:
        self.has_evaluated = False
        self._thread, self._lines = _thread.get_ident(), _lines_of(sys._getframe())
        self._batches = page.counters[wire.BATCHES]

    def capture_next_step(self, ended: captures.Capture, components: list[kinds.Component]) -> captures.Capture | None:
        """Return the small state for the next step's start, or None unless the loop is seen to have begun that step.

        It is past that if the loop stands above the line of its update. Random numbers that have been drawn since the
        update are put down to the new step, unless the job was seen to evaluate.
        """
        raised = [(frame.f_code, line) for frame, line in traceback.walk_tb(getattr(sys, "last_traceback", None))]
        pairs = zip(self._lines, raised or _lines_of(sys._current_frames().get(self._thread)))
        then, now = next(((one, other) for one, other in pairs if one != other), ((None, 0), (None, 0)))
        if then[0] is not now[0] or now[1] >= then[1] or ended.copy:
            return None
        values = packing.unpack(ended.entry.data)
        has_evaluated = self.has_evaluated or page.counters[wire.BATCHES] != self._batches
        if has_evaluated and not generators.are_as(values[generators.KEY]):
            return None
        for each in components:
            if each.is_set_by_updates:
                values[each.name] = each.capture()
            elif not each.is_trained and packing.pack(each.capture())[0] != packing.pack(values[each.name])[0]:
                return None  # Nothing tells on which side of the step's beginning it changed.
        taken = captures.take(BEGIN, ended.entry.update, ended.entry.step, ended.entry.update, values)
        return None if taken.on_device else taken


def _lines_of(frame: FrameType | None) -> list[tuple[Any, int]]:
    """Return the code and line of this frame and its callers, the outermost first."""
    return [(each.f_code, line) for each, line in traceback.walk_stack(frame)][::-1] if frame else []
