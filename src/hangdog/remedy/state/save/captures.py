"""Copies a training's small state as each step begins and each update ends, into memory and into the journal."""

from __future__ import annotations

from typing import Any

from ..components import generators
from ..components.kinds import Component, StateEntry
from ..errors import CannotSave, NotPlain
from ..store import journal
from ..store.journal import END, JournalEntry, key_of
from ..tensors import device, packing, samples
from ..tracking import weight_checks
from .device_copies import DeviceCopy

KEPT = 3  # steps, besides those that the GPU has yet to take: ranks may be an update apart, and one may be half written


class Capture:
    """A copy of a training's small state, such as schedulers and generators, at the start or end of one step."""

    def __init__(self, entry: JournalEntry, on_device: list[Any]) -> None:
        self.entry = entry
        self.on_device = on_device  # until it is kept
        self.copy: DeviceCopy | None = None  # of those
        self.samples: list[Any] = []  # of the tensors that no optimizer trains
        self.fences: list[Any] = []  # events behind the samples
        self.outlines: dict[str, bytes] = {}  # by component, where its large tensors are on a GPU

    @property
    def is_ready(self) -> bool:
        """Whether the GPU has come to this point, as far as that matters."""
        return (not self.copy or self.copy.has_arrived) and all(fence.query() for fence in self.fences)

    def as_it_was(self, entry: StateEntry) -> StateEntry:
        """Return a large state dict with its present tensors, and with the plain values that it had at this capture."""
        if entry.key not in self.outlines:
            return entry
        tensors = packing.pack(entry.value, inline=False)[1]
        return entry._replace(value=packing.unpack(self.outlines[entry.key], tensors.__getitem__))

    def whole_entry(self) -> JournalEntry:
        """Return the entry with the tensors that were on a GPU. The capture must be ready."""
        return self.entry._replace(tensors=self.copy.items(self.entry.key)) if self.copy else self.entry


def contents(components: list[Component], with_generators: bool) -> dict[str, Any]:
    found = {component.name: component.capture() for component in components}
    if with_generators:
        found[generators.KEY] = generators.capture()
    return found


def take(kind: int, update: int, step: int, base: int, values: dict[str, Any]) -> Capture:
    """Serialise the small state `values` of a step's start or end (`kind`). Raise CannotSave unless plain data."""
    try:
        data, on_device = packing.pack(values)
    except NotPlain as error:
        name = next(name for name, value in values.items() if not packing.is_plain(value))
        raise CannotSave(f"`{name}` holds a {error}, and only plain data is saved") from None
    return Capture(JournalEntry(kind, update, step, base, data), on_device)


class CaptureHistory:
    """Keeps copies of a rank's small state at its last few steps, and samples of weights that no optimizer trains."""

    def __init__(self, path: str, components: list[Component]) -> None:
        self.journal = journal.JournalWriter(path)
        self.kept: dict[str, Capture] = {}
        self._components = components
        self._with_untrained: list[Component] = []

    def review(self) -> None:
        self._with_untrained = [component for component in self._components if component.untrained_tensors()]

    def keep(self, taken: Capture, in_flight: int) -> None:
        """Add a capture, and drop those that a save cannot need although `in_flight` updates are still queued."""
        if self._with_untrained:
            taken.samples = samples.take(self._untrained_tensors())
            taken.fences = device.fences(taken.samples)
        if taken.fences:
            taken.outlines = {each.name: outline for each in self._with_untrained if (outline := each.outline())}
        if taken.on_device:
            taken.copy, taken.on_device = DeviceCopy(taken.on_device, self.journal), []
        self.journal.put(taken.entry, taken.copy.layout if taken.copy else None)
        self.kept[taken.entry.key] = taken
        if taken.copy:
            taken.copy.start()
        while len(self.kept) > 2 * (KEPT + in_flight):
            del self.kept[oldest := next(iter(self.kept))]
            self.journal.drop(oldest)

    def is_ahead_of(self, taken: Capture) -> bool:
        """Return whether Python has made captures that the GPU has not come to, after this one."""
        return any(not each.is_ready for each in list(self.kept.values()) if each is not taken)

    def clear(self) -> None:
        for key in self.kept:
            self.journal.drop(key)
        self.kept.clear()

    def _untrained_tensors(self) -> list[Any]:
        return [each for component in self._with_untrained for each in samples.some(component.untrained_tensors())]

    def untrained_changed_since(self, taken: Capture) -> set[int]:
        now = map(weight_checks.sample_now, self._untrained_tensors())
        return {n for n, (one, other) in enumerate(zip(now, taken.samples)) if one != weight_checks.sample_bytes(other)}

    def have_untrained_changed(self, update: int) -> list[str]:
        """Return the components whose tensors that no optimizer trains, as in an EMA, have changed since this update.

        Raise CannotSave if the job seems to be half way through changing them.
        """
        last, before = self.kept[key_of(END, update)], self.kept.get(key_of(END, update - 1))
        changed = self.untrained_changed_since(last)
        pairs = enumerate(zip(last.samples, before.samples if before else ()))
        usual = {n for n, (one, other) in pairs if weight_checks.sample_bytes(one) != weight_checks.sample_bytes(other)}
        if changed and 2 * len(changed) < len(usual):
            raise CannotSave("it is half way through changing weights that no optimizer trains, such as an EMA")
        return self.owners_of(changed)

    def owners_of(self, changed: set[int]) -> list[str]:
        """Return the names of the components that these samples of untrained tensors are from."""
        names = [each.name for each in self._with_untrained for _ in samples.some(each.untrained_tensors())]
        return sorted({names[index] for index in changed})
