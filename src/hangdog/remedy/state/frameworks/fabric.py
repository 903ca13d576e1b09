"""Takes the model and the optimizer as Lightning Fabric's `setup` returns them, and finds the scaler that it hides."""

from __future__ import annotations

from typing import Any

from ....probe.objects import is_a
from .base import Framework


def _is_wrapper(thing: Any, name: str) -> bool:
    return any(is_a(thing, f"{package}.wrappers", name) for package in ("lightning.fabric", "lightning_fabric"))


def _unwrap(thing: Any) -> Any:
    if _is_wrapper(thing, "_FabricOptimizer"):
        return thing.optimizer
    return thing.module if _is_wrapper(thing, "_FabricModule") else thing


def _scaler_of(thing: Any) -> Any:
    return getattr(thing._strategy.precision, "scaler", None) if _is_wrapper(thing, "_FabricOptimizer") else None


FRAMEWORK = Framework(unwrap=_unwrap, scaler_of=_scaler_of)
