"""Puts a saved state into the job's objects, at each moment where the job would otherwise run off its course."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...notices import say
from ..components import generators
from ..components.kinds import FOUND, Component
from ..errors import reason_of
from ..store.journal import update_of
from ..tracking import resumes
from .doubling import Doubling
from .saved_state import SavedState

EARLY = "tensors of `{}` that no optimizer trains are from within the failed step"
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
        saved.prepare_for(components)
        resumes.tell(*saved.differences())
        resumes.stop(*(f"{each} was lost with that rank" for each in saved.manifest.get("missing", ())))
        unsaved = [each for each in components if not saved.fits(each.signature())]
        resumes.tell(*(f"the state has nothing that fits `{each.name.removeprefix(FOUND)}`" for each in unsaved))
        self.saved, self._components = saved, [each for each in components if each not in unsaved]
        self.awaits_update: bool = saved.manifest["again"]
        self.is_loading = False
        self._start, self._end = saved.own["start"], saved.manifest["end"]
        self._updates_left = update_of(self._end) - update_of(self._start)
        self._doubling: Doubling | None = None  # after the repeated update
        self.early: Doubling | None = None  # within the first step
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
            self._await_early_change()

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
                moved = self.saved.own["moved"]  # the components' names; only a flag in format 2
                self._doubling = Doubling(
                    self.saved, [c for c in self._components if moved is True or c.name in (moved or ())]
                )

    def _await_early_change(self) -> None:
        """Watch the weights that the last attempt had changed within the failed step, as a key encoder does."""
        early = [each for each in self._components if each.name in self.saved.own.get("early", ())]
        # A buffer, such as a queue, is changed after it has been used, so it cannot be put right.
        weights = [each for each in early if all(isinstance(t, torch.nn.Parameter) for t in each.untrained_tensors())]
        resumes.tell(*(EARLY.format(each.name) for each in early if self.awaits_update or each not in weights))
        if weights and not self.awaits_update and not self.early:
            self.early = Doubling(self.saved, weights)

    def undo_doubling(self) -> None:
        """Reload the tensors that the repeated step has now changed a second time, before the job evaluates them."""
        with _or_halt():
            if self._doubling:
                self._doubling.undo()

    def finish(self) -> None:
        with _or_halt():
            if self._doubling:
                self._doubling.finish()


@contextlib.contextmanager
def _or_halt() -> Iterator[None]:
    """End the job if the block fails. A hook would swallow an exception, and the job train on from half a state."""
    try:
        yield
    except Exception as error:
        resumes.halt(f"The saved state could not be loaded: {reason_of(error)}")
