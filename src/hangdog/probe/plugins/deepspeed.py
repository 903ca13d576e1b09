"""Counts a DeepSpeed engine's step once, although ZeRO steps its inner optimizer once for each group of weights."""

from __future__ import annotations

from .. import hooks, progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(module: Any) -> None:
    hooks.observe(module.DeepSpeedEngine, "_take_model_step", progress.begin_compound_step, progress.end_compound_step)
