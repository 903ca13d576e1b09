"""Saves the optimizer and the scheduler inside Accelerate's wrappers, since those are what take the steps."""

from __future__ import annotations

from typing import Any

from ....probe.objects import is_a
from .base import Framework


def _unwrap(thing: Any) -> Any:
    if is_a(thing, "accelerate.optimizer", "AcceleratedOptimizer"):
        return _unwrap(thing.optimizer)
    return thing.scheduler if is_a(thing, "accelerate.scheduler", "AcceleratedScheduler") else thing


def _scaler_of(thing: Any) -> Any:
    return thing.scaler if is_a(thing, "accelerate.optimizer", "AcceleratedOptimizer") else None


FRAMEWORK = Framework(unwrap=_unwrap, scaler_of=_scaler_of)
