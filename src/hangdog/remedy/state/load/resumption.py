"""Puts a saved state into the job's objects, at each moment where the job would otherwise run off its course."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...notices import say
from ..components import generators
from ..components.kinds import Component
from ..tracking import resumes
from .saved_state import SavedState


class Resumption:
    """Loads a checkpoint into the job's model, optimizer and other objects, up to the job's first new step.

    If the state was saved between an update and the next step, the job runs that step again, and the saved tensors
    replace the result of its update.
    """

    def __init__(self, saved: SavedState, components: list[Component], signature: dict[str, str]) -> None:
        saved.check(signature)
        resumes.begin(saved.step)
        resumes.tell(*saved.manifest["approximate"])
        resumes.stop(*(f"{each} was lost with that rank" for each in saved.manifest.get("missing", ())))
        self._saved, self._components = saved, components
        self.awaits_update: bool = saved.manifest["again"]
        self.is_loading = False
        self._load(components)
        self._restore(saved.own["start"])
        again = f", by going through step {saved.step} again with its saved result" if self.awaits_update else ""
        say(f"resuming after step {saved.step} from {saved.folder}{again}", is_routine=True)

    def _load(self, components: list[Component]) -> None:
        self.is_loading = True
        with torch.no_grad():
            for component in components:
                component.load(self._saved)
        self.is_loading = False

    def _restore(self, key: str) -> None:
        values = self._saved.captured(key)
        for component in self._components:
            # An average that was lost must forget its count too.
            is_lost = self._saved.lacks(component.name) and not (component.is_trained or component.is_set_by_updates)
            if values.get(component.name) is not None and not is_lost:
                component.restore(values[component.name])
        if generators.KEY in values:
            generators.restore(values[generators.KEY])

    def arrive(self) -> None:
        """Restore the random generators, now that the loader has caught up to the saved position."""
        generators.restore(self._saved.captured(self._saved.own["start"])[generators.KEY])

    def rewind(self) -> None:
        """Restore the saved counters, learning rates and generators again, as a framework's start may reset them."""
        self._restore(self._saved.own["start"])

    def replace_update(self, finished: str) -> None:
        """Overwrite the result of a repeated optimizer step with the saved weights and optimizer state.

        `finished` names the optimizer if its step is done.
        """
        with _or_exit():
            self._load([component for component in self._components if component.changes_in_update])
            if finished == self._saved.own["last"]:
                self._restore(self._saved.manifest["end"])
                self.awaits_update = False

    def finish(self) -> None:
        """Reload tensors that no optimizer trains, such as an EMA, if repeating the saved step changed them twice."""
        if self._saved.manifest["again"] and self._saved.own["moved"]:
            with _or_exit(), torch.no_grad():
                for component in self._components:
                    component.load_untrained_tensors(self._saved)


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    """Turn an exception in the block into SystemExit, which hooks do not swallow: a failed load must stop the job."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"hangdog: the saved state could not be loaded: {error}") from error
