"""The marks of a session: taken as a step begins and as an update ends, kept in memory and in the journal."""

from __future__ import annotations

from typing import Any

import torch

from ..components import generators
from ..components.kinds import Part
from ..store import journal
from ..store.journal import END, Mark, key_of
from ..tensors import packing, samples
from ..tracking import weight_checks
from .discovery import Refusal
from .plain import NotPlain

GENERATORS = ""  # their key in a mark, which no part can have


class Taken:
    """A mark with what cannot go into its bytes without waiting for a GPU."""

    def __init__(self, mark: Mark, on_device: list[Any]) -> None:
        self.mark = mark
        self.copies = [tensor.detach().clone() for tensor in on_device]
        self.samples: list[Any] = []  # of the followers
        self.fence = torch.cuda.current_stream(on_device[0].device).record_event() if on_device else None

    @property
    def is_ready(self) -> bool:
        return self.fence is None or bool(self.fence.query())


def contents(parts: list[Part], with_generators: bool) -> dict[str, Any]:
    found = {part.name: part.mark() for part in parts}
    if with_generators:
        found[GENERATORS] = generators.capture()
    return found


def take(kind: int, update: int, step: int, base: int, values: dict[str, Any]) -> Taken:
    try:
        data, on_device = packing.pack(values)
    except NotPlain as error:
        name = next(name for name, value in values.items() if not packing.is_plain(value))
        raise Refusal(f"`{name}` holds a {error}, and only plain data is saved") from None
    return Taken(Mark(kind, update, step, base, data), on_device)


class Marks:
    def __init__(self, path: str, parts: list[Part]) -> None:
        self.journal = journal.Writer(path)
        self.kept: dict[str, Taken] = {}
        self._parts = parts
        self._with_followers: list[Part] = []

    def review(self) -> None:
        self._with_followers = [part for part in self._parts if part.followers()]

    def keep(self, taken: Taken, in_flight: int) -> None:
        if self._with_followers:
            taken.samples = samples.take(self._followers())
        self.kept[taken.mark.key] = taken
        while len(self.kept) > 2 * (journal.KEPT + in_flight):
            del self.kept[next(iter(self.kept))]
        self.journal.put(taken.mark)

    def _followers(self) -> list[Any]:
        return [each for part in self._with_followers for each in samples.some(part.followers())]

    def followers_changed_since(self, taken: Taken) -> set[int]:
        now = map(weight_checks.sample_now, self._followers())
        return {n for n, (one, other) in enumerate(zip(now, taken.samples)) if one != weight_checks.sample_bytes(other)}

    def have_followers_moved(self, update: int) -> bool:
        """Whether the job has changed them since that update. Refuses if it seems to be half way through that."""
        last, before = self.kept[key_of(END, update)], self.kept.get(key_of(END, update - 1))
        changed = self.followers_changed_since(last)
        pairs = enumerate(zip(last.samples, before.samples if before else ()))
        usual = {n for n, (one, other) in pairs if weight_checks.sample_bytes(one) != weight_checks.sample_bytes(other)}
        if changed and 2 * len(changed) < len(usual):
            raise Refusal("it is half way through changing weights that no optimizer trains, such as an EMA")
        return bool(changed)
