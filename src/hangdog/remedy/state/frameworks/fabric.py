"""Takes the objects that Lightning Fabric's `setup` returns, and finds the scaler and the loggers that Fabric keeps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ....probe import hooks
from ....probe.objects import is_a
from .. import tracked
from ..components.kinds import Component
from ..hand_written import job_logs
from . import lightning_loggers
from .base import Framework
from .log_lines import LogLines

_PACKAGES = ("lightning.fabric", "lightning_fabric")

_latest: Callable[[], Any] = lambda: None  # noqa: E731  the Fabric that the job has made last


def _install() -> None:
    def note(_: object, fabric: Any, *__: object) -> None:
        global _latest
        _latest = weakref.ref(fabric)

    for package in _PACKAGES:
        hooks.after_import(package, lambda module: hooks.observe(module.Fabric, "__init__", after=note))


def _is_wrapper(thing: Any, name: str) -> bool:
    return any(is_a(thing, f"{package}.wrappers", name) for package in _PACKAGES)


def _unwrap(thing: Any) -> Any:
    if _is_wrapper(thing, "_FabricOptimizer"):
        return thing.optimizer
    return thing.module if _is_wrapper(thing, "_FabricModule") else thing


def _scaler_of(thing: Any) -> Any:
    return getattr(thing._strategy.precision, "scaler", None) if _is_wrapper(thing, "_FabricOptimizer") else None


def _claim(objects: dict[str, Any]) -> list[Component]:
    fabric = _latest()
    return [_Loggers(fabric)] if fabric and fabric.loggers else []


class _Loggers(Component):
    """Has Fabric's loggers go on in the same version, and log no line twice."""

    def __init__(self, fabric: Any) -> None:
        super().__init__("_fabric_loggers")
        self._fabric = fabric
        self._lines: LogLines | None = None
        self._position: Any = None  # in the state that was restored

    def review(self) -> None:
        if not self._lines and (training := tracked.current):
            self._lines = lines = LogLines(training.identity, is_resumed=self._position is not None)
            lines.restore(self._position or lines.capture())

            def step() -> int:
                lines.is_muted = job_logs.is_repeating
                return training.step

            lightning_loggers.count_lines(self._fabric.loggers, lines, step)

    def capture(self) -> Any:
        return self._lines and (lightning_loggers.versions_of(self._fabric), self._lines.capture())

    def restore(self, captured: Any) -> None:
        if self._position is None:
            hooks.quietly(lightning_loggers.continue_versions, self._fabric, captured[0])
        self._position = captured[1]
        if self._lines:
            self._lines.restore(self._position)


FRAMEWORK = Framework(install=_install, unwrap=_unwrap, claim=_claim, scaler_of=_scaler_of)
