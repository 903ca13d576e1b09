"""Undoes the second change of tensors that no optimizer trains, such as an EMA's, in work that is done again.

They are saved as they were at the failure. If the last attempt had changed them since the point from which the job goes
on, the job will make that change again. So they are loaded once more as soon as it has, and before it uses them.
"""

from __future__ import annotations

from typing import Any

import torch

from ..components.kinds import Component, ModuleComponent
from ..tracking import weight_checks
from .saved_state import SavedState


class Doubling:
    """Watches these components, which have just been loaded, for their next change."""

    def __init__(self, saved: SavedState, components: list[Component]) -> None:
        self._saved, self._digests = saved, {each: _digest(each) for each in components}
        self._awaited = list(components)
        self._hooks = [part.register_forward_pre_hook(self.undo) for each in components for part in _users(each)]

    def undo(self, *_: object) -> None:
        """Reload those that have changed by now."""
        for each in [each for each in self._awaited if _digest(each) != self._digests[each]]:
            self._reload(each)

    def _reload(self, component: Component) -> None:
        self._awaited.remove(component)
        with torch.no_grad():
            component.load_untrained_tensors(self._saved)

    def finish(self) -> list[str]:
        """Reload all that is left. Return the components that were not seen to change once, and before their use."""
        for hook in self._hooks:
            hook.remove()
        odd = [c.name for c, digest in self._digests.items() if c in self._awaited or _digest(c) != digest]
        for each in list(self._awaited):
            self._reload(each)
        return odd


def _digest(component: Component) -> int:
    return weight_checks.digest(component.untrained_tensors())


def _users(component: Component) -> list[Any]:
    """Return the submodules that hold a component's untrained weights."""
    if not isinstance(component, ModuleComponent):
        return []
    untrained = set(map(id, component.untrained_tensors()))
    parts = (each for each in component.module.modules() if not isinstance(each, torch.jit.ScriptModule))
    return [each for each in parts if not untrained.isdisjoint(map(id, each._parameters.values()))]
