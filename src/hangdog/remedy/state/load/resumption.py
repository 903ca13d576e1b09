"""Puts a saved state into the job's objects, at each moment where the job would otherwise run off its course."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...notices import say
from ..components import generators
from ..components.kinds import FOUND, Component, ModuleComponent
from ..errors import reason_of
from ..tracking import resumes, weight_checks
from .saved_state import SavedState

_LOGS = "What the last attempt logged after that point to a terminal or a tracker cannot be taken back."


class Resumption:
    """Loads a checkpoint into the job's model, optimizer and other objects, up to the job's first new step.

    If the state was saved between an update and the next step, the job runs that step again, and the saved tensors
    replace the result of its update.
    """

    def __init__(self, saved: SavedState, components: list[Component]) -> None:
        given = [each for each in components if not each.name.startswith(FOUND)]
        saved.check({key: text for each in given for key, text in each.signature().items()}, but=FOUND)
        resumes.begin(saved.step)
        resumes.tell(*saved.manifest["approximate"])
        resumes.stop(*(f"{each} was lost with that rank" for each in saved.manifest.get("missing", ())))
        unsaved = [each for each in components if not each.signature().items() <= saved.signature.items()]
        resumes.tell(*(f"the state has nothing that fits `{each.name.removeprefix(FOUND)}`" for each in unsaved))
        self.saved, self._components = saved, [each for each in components if each not in unsaved]
        self.awaits_update: bool = saved.manifest["again"]
        self.is_loading = False
        self._start, self._end = saved.own["start"], saved.manifest["end"]
        self._updates_left = _update_of(self._end) - _update_of(self._start)
        self._doubled: dict[Component, int] = {}  # those that the repeated step will change a second time
        self._hooks: list[Any] = []
        self._load(self._components)
        self._restore(self._start)
        again = f", by going through step {saved.step} again with its saved result" if self.awaits_update else ""
        say(f"resuming after step {saved.step} from {saved.folder}{again}. {_LOGS}", is_routine=True)

    def _load(self, components: list[Component]) -> None:
        self.is_loading = True
        with torch.no_grad():
            for component in components if self.saved.has_tensors else ():
                component.load(self.saved)
        self.is_loading = False

    def _restore(self, key: str) -> None:
        values = self.saved.captured(key)
        # A rank that was killed has only a replica's capture of the update that it did not finish.
        is_own = self.saved.has_own(key)
        for component in self._components:
            # An average that was lost must forget its count too.
            is_lost = self.saved.lacks(component.name) and not (component.is_trained or component.is_set_by_updates)
            if values.get(component.name) is not None and not is_lost and (is_own or component.changes_in_update):
                component.restore(values[component.name])
        if generators.KEY in values and is_own:
            generators.restore(values[generators.KEY])

    def arrive(self, reloads: bool = False) -> None:
        """Restore the random generators, and what the job sets once in its loop, now that it is at the saved point.

        `reloads` restores all else again too, since the code that led here may have changed it.
        """
        with _or_halt():
            values = self.saved.captured(self._start)
            grown = [each for each in self._components if each.name in values and each.arrive(values[each.name])]
            self._load(self._components if reloads else grown)
            if reloads:
                self.rewind()
            generators.restore(values[generators.KEY])

    def rewind(self) -> None:
        """Restore the saved counters, learning rates and generators again, as a framework's start may reset them."""
        self._restore(self._start)

    def has_updates_to_come(self, optimizer: str) -> bool:
        """Return whether this optimizer's update, which is ending, is not yet the last of those that are repeated."""
        return self.awaits_update and (self._updates_left > 1 or optimizer != self.saved.own["last"])

    def replace_update(self, finished: str) -> None:
        """Overwrite the result of a repeated optimizer step with the saved weights and optimizer state.

        `finished` names the optimizer if its step is done.
        """
        with _or_halt():
            self.awaits_update = self.has_updates_to_come(finished)
            self._updates_left -= 1
            self._load([each for each in self._components if each.changes_in_update or not self.awaits_update])
            if not self.awaits_update:
                self._restore(self._end)
                self._await_doubling()

    def _await_doubling(self) -> None:
        """Watch the tensors that the last attempt had already changed after its update, such as an EMA's."""
        moved = self.saved.own["moved"]  # their components' names; only a flag in format 2
        for each in self._components:
            if moved is True or each.name in (moved or ()):
                self._doubled[each] = weight_checks.digest(each.untrained_tensors())
                if isinstance(each, ModuleComponent) and not each.is_trained:
                    self._hooks += [
                        part.register_forward_pre_hook(self.undo_doubling) for part in _entries(each.module)
                    ]

    def undo_doubling(self, *_: object, is_last_call: bool = False) -> None:
        """Reload the tensors that the repeated step has now changed a second time, before the job evaluates them."""
        with _or_halt(), torch.no_grad():
            for each, digest in list(self._doubled.items()):
                if is_last_call or weight_checks.digest(each.untrained_tensors()) != digest:
                    each.load_untrained_tensors(self.saved)
                    del self._doubled[each]

    def finish(self) -> None:
        self.undo_doubling(is_last_call=True)
        for hook in self._hooks:
            hook.remove()


def _update_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def _entries(module: Any) -> list[Any]:
    """Return the modules whose forward pass may be the first to use an average: itself, and any that it wraps."""
    return [each for each in (module, *module.children()) if not isinstance(each, torch.jit.ScriptModule)]


@contextlib.contextmanager
def _or_halt() -> Iterator[None]:
    """End the job if the block fails. A hook would swallow an exception, and the job train on from half a state."""
    try:
        yield
    except Exception as error:
        resumes.halt(f"The saved state could not be loaded: {reason_of(error)}")
