"""Saves which weights train and which modules are in training mode, since a loop may set either only once."""

from __future__ import annotations

import operator
from typing import Any

from ..tracking import resumes
from .kinds import Component, ModuleComponent

_trains, _is_training = operator.attrgetter("requires_grad"), operator.attrgetter("training")


class Modes(Component):
    """Saves `requires_grad` of each weight and `training` of each submodule."""

    at_begin_only = True

    def __init__(self, modules: list[ModuleComponent]) -> None:
        super().__init__("_modes")
        self._parts = {each.name: (each.weights, list(each.module.modules())) for each in modules}
        self._at_start = {name: bytes(map(_trains, weights.values())) for name, (weights, _) in self._parts.items()}

    def capture(self) -> Any:
        return {
            name: (self._at_start[name], bytes(map(_trains, weights.values())), bytes(map(_is_training, modules)))
            for name, (weights, modules) in self._parts.items()
        }

    def arrive(self, captured: Any) -> bool:
        for name in self._parts.keys() & captured.keys():
            (weights, modules), (at_start, trains, is_training) = self._parts[name], captured[name]
            if len(at_start) != len(weights):
                continue
            if edited := [key for key, then, now in zip(weights, at_start, self._at_start[name]) if then != now]:
                resumes.stop(f"the job begins with other weights frozen than it did, such as `{edited[0]}`")
            for (key, weight), flag in zip(weights.items(), trains):
                if key not in edited and weight.requires_grad != flag:
                    weight.requires_grad_(bool(flag))
            for module, flag in zip(modules, is_training if len(is_training) == len(modules) else b""):
                module.training = bool(flag)
        return False
