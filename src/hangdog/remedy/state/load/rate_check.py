"""Compares the learning rates of a resumed job's first update with those that the last attempt had for it."""

from __future__ import annotations

from typing import Any

from ..components.kinds import Component, OptimizerComponent, ScalerComponent
from ..tracking import resumes
from .saved_state import SavedState

ADVICE = (
    "Work the rate out from the step, or from a plain variable or a scheduler. "
    "If you have changed it on purpose, add --allow-inexact."
)


def rates_of(components: list[Component]) -> dict[str, list[float | None]]:
    """Return the learning rates of torch's own optimizers, by name. Others may set theirs within an update."""
    stock = (each for each in components if isinstance(each, OptimizerComponent))
    return {each.name: _rates(each.capture()) for each in stock if type(each.optimizer).__module__.startswith("torch.")}


def _rates(groups: list[dict[str, Any]]) -> list[float | None]:
    return [float(rate) if isinstance(rate := group.get("lr"), float) else None for group in groups]


class RateCheck:
    """Knows the rates that the job must come to, if the last attempt got far enough to set them."""

    def __init__(self, saved: SavedState, components: list[Component]) -> None:
        self._components, self._is_repeated = components, saved.manifest["again"]
        captured = saved.captured(saved.manifest["end"] if self._is_repeated else saved.own["start"])
        then = {name: _rates(captured[name]) for name in rates_of(components) if name in captured}
        self._expected = then if self._is_repeated else saved.own.get("rates", {})
        if not self._is_repeated:
            # The last attempt may have been past steps that a scaler had skipped, or have set no rate yet.
            may_skip = any(isinstance(each, ScalerComponent) and each.capture() for each in components)
            self._expected = {
                name: each for name, each in self._expected.items() if each != then.get(name) and not may_skip
            }
        if saved.is_resized:  # A schedule may count in batches of an epoch, or scale with the number of ranks.
            self._expected = {}

    def note(self) -> None:
        """Count the present rates as reached, since a job may set new ones for each batch that it accumulates."""
        if not self._is_repeated:
            now = rates_of(self._components)
            self._expected = {name: each for name, each in self._expected.items() if each != now.get(name)}

    def check(self, name: str) -> None:
        """End the job if this optimizer's update was not made at the expected rates."""
        if name in self._expected and self._expected[name] != rates_of(self._components)[name]:
            resumes.stop(f"`{name}` has another learning rate than it had at this step", advice=ADVICE)
