"""Saves and restores a loader's position in the data.

A pass over the data is begun again from the random generators that it began with, and read up to the saved position.
The last batch is compared with the one that the last attempt had.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from itertools import cycle
from typing import Any, Protocol

import torch

from ....probe import hooks, progress
from ..tensors import packing
from ..tracking import resumes
from . import epoch_order, generators
from .kinds import Component
from .passes import (
    LOOK_AHEAD,
    base_of,
    caveats_of,
    checksum_of,
    is_indexed,
    note_iterator,
    order_of,
    owners_of,
    replay,
    restore_order,
    signature_of,
)

FETCHES_WATCHED = 8

_tracked: dict[int, DataPosition] = {}  # by the id of the loader, which its DataPosition keeps alive
_patched: set[type] = set()
_loaded: list[Any] | None = None  # during a fetch, what a DataLoader has given, before a wrapper moves it to a GPU


class StepListener(Protocol):
    """An object that a training DataLoader notifies when a new training step begins."""

    update: int

    def arrive(self) -> None: ...
    def begin(self, again: bool = False) -> None: ...
    def prepare_begin(self) -> Callable[[], None]: ...


class HandWritten(Protocol):
    """A hand-written loop, which decides by where a batch is fetched whether that begins a step."""

    def lead_of(self, position: DataPosition, leads: dict[str, int]) -> int | None:
        """Return how many batches the job fetches before the saved point, or None if this pass is another one."""

    def caught_up(self, position: DataPosition) -> None: ...

    def prepare_fetch(self, position: DataPosition, opened: TrackedIterator) -> Callable[[], None] | None:
        """Take a capture if this fetch may begin a step, and return a function to call if it does."""


def install() -> None:
    def keep(batch: Any, iterator: Any) -> None:
        if _loaded is None:  # The job has made this loader after its call of `resume`.
            iterator._hangdog_checksum = checksum_of(batch)
        else:
            _loaded[:] = [batch]

    hooks.observe(torch.utils.data.DataLoader, "__iter__", after=note_iterator)
    hooks.observe(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", after=keep)


class TrackedIterator:
    """Wraps a DataLoader's iterator for one epoch, to count its batches and, on resume, skip to the saved one."""

    def __init__(self, owner: DataPosition, iterator: Any, order: bytes, resumed: dict[str, Any] | None) -> None:
        self.owner, self.iterator, self.resumed = owner, iterator, resumed
        # "recent" has the generators before the latest fetches, if those draw from them.
        self.position: dict[str, Any] = {"order": order, "first": None, "served": 0, "checksum": None, "recent": {}}
        self.is_over = self.is_secondary = False
        self.repeats: list[Any] | None = None  # what a `cycle` around it has kept

    def __iter__(self) -> TrackedIterator:
        return self

    def __len__(self) -> int:
        return len(self.owner.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "iterator"), name)

    def __next__(self) -> Any:
        if self.resumed and (ahead := self.owner.catch_up(self)):
            return ahead[0]
        fetched = hooks.quietly(self.owner.before_fetch, self)
        try:
            batch = self.fetch()
        except BaseException as error:
            self.is_over = isinstance(error, StopIteration)
            hooks.hide_frame(error)
            raise
        if fetched:
            hooks.quietly(fetched)
        return batch

    def fetch(self) -> Any:
        global _loaded
        _loaded = loaded = list[Any]()
        try:
            batch = next(self.iterator)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        finally:
            _loaded = None
        self.position["served"] += 1
        self.position["checksum"] = hooks.quietly(checksum_of, loaded[0] if loaded else batch)
        return batch


class DataPosition(Component):
    """Saves and restores how far a DataLoader has got in its current epoch.

    If it has a `listener`, its first fetch after an optimizer update marks the beginning of a step. If it has a `loop`,
    that decides.
    """

    at_begin_only = True

    def __init__(self, name: str, loader: Any) -> None:
        super().__init__(name)
        self.loader = self.thing = loader
        self.listener: StepListener | None = None
        self.loop: HandWritten | None = None
        self.is_awaited = False  # The job may look at the data on its way back, so each pass could be the saved one.
        self.is_read_by_thread = False
        self.leads: dict[str, int] = {}  # batches that the job holds as a step begins, by the kind of that mark
        self.resumed: dict[str, Any] | None = None
        self.current: Callable[[], TrackedIterator | None] = lambda: None
        self._is_indexed = is_indexed(loader)
        self._keeps_own_place = hasattr(type(base_of(loader)), "state_dict")
        self._length: int | None = None
        self._began_at = -1  # the update at which the current pass began
        self._beginning: bytes | None = None  # the order of a pass that is about to begin
        self._cycled: dict[str, Any] | None = None  # the position in a pass that a `cycle` repeats
        self._draws = False  # A fetch was seen to draw random numbers in this process.
        self._fetches = 0
        self._owners: list[Any] = []

    def start_tracking(self) -> None:
        kind = type(self.loader)
        if kind not in _patched:
            _patch(kind)
        _tracked[id(self.loader)] = self
        self._owners = owners_of(self.loader)

    def stop_tracking(self) -> None:
        _tracked.pop(id(self.loader), None)

    def signature(self) -> dict[str, str]:
        return {self.name: signature_of(self.loader)}

    def caveats(self) -> list[str]:
        own = self._keeps_own_place and bool(getattr(self.loader, "num_workers", 0))
        found = ["a stateful loader's workers go on with other random numbers"] if own else []
        return found + (
            ["batches that another thread had fetched ahead are left out"] if self.is_read_by_thread else []
        )

    def capture(self) -> Any:
        current = self.current()
        if self._cycled and (not current or current.is_over):
            return {**self._cycled, "leads": self.leads}
        if self._beginning or not current or current.is_over:
            order = self._beginning or order_of([self.loader], self._owners, with_shared=not self.loop)
            return self.resumed or {"order": order, "served": None, "leads": self.leads}
        own = {"own": self.loader.state_dict()} if self._keeps_own_place and not current.resumed else {}
        return {**(current.resumed or current.position), **own, "leads": self.leads}

    def restore(self, captured: Any) -> None:
        self.resumed, self.leads = captured, captured.get("leads", {})
        self._draws = bool(captured.get("recent"))

    def note_cycle(self, opened: TrackedIterator) -> None:
        """Keep the position in this pass once it is over, since an `itertools.cycle` will repeat its batches."""
        opened.position["is_cycled"], self._cycled = True, opened.position

    @property
    def is_repeating(self) -> bool:
        return bool(self._cycled) and getattr(self.current(), "is_over", True)

    def open(self, stock: Callable[[Any], Any]) -> Any:
        """Return a batch-counting iterator for a new epoch, made with `stock`, the loader's own `__iter__`."""
        resumed, self.resumed = self.resumed, self.resumed if self.is_awaited else None
        outside = generators.capture() if resumed else {}
        if resumed:
            restore_order([self.loader], resumed["order"])
        if resumed and resumed["served"] is None:
            resumed = None
            generators.restore(outside)
            self._caught_up()
        if resumed and "own" in resumed:
            self.loader.load_state_dict(resumed["own"])
        earlier, order = self.current(), hooks.quietly(order_of, [self.loader])
        is_secondary = bool(earlier and not (resumed or earlier.is_over) and earlier.position["served"] != self._length)
        if not (resumed or is_secondary):
            hooks.quietly(self._begin_with_pass, order)
        if resumed and "shift" in resumed:
            epoch_order.rearrange(base_of(self.loader), *resumed["shift"])
        opened = TrackedIterator(self, stock(self.loader), order, resumed)
        opened.position["stride"] = hooks.attempt(epoch_order.stride_of, base_of(self.loader))
        if resumed:
            generators.restore(outside)
        opened.is_secondary = is_secondary  # Its fetches will tell a look at the data from a pass that takes over.
        if not is_secondary:
            self.adopt(opened)
        return opened

    def take_over(self, iterator: Any) -> Any:
        """Return a batch-counting iterator in place of one that the job made before `resume`, and has not used."""
        if self.resumed and not self.resumed.get("is_taken_over"):
            return iter(self.loader)
        opened = self.open(lambda _: iterator)
        opened.position["is_taken_over"] = True
        return opened

    def adopt(self, opened: TrackedIterator) -> None:
        self.current, opened.is_secondary, self._cycled = weakref.ref(opened), False, None
        self._length = hooks.attempt(len, self.loader) if self._is_indexed else None
        self._began_at = self.listener.update if self.listener else -1

    def _begin_with_pass(self, order: bytes) -> None:
        if self.listener:
            self._beginning = order
            try:
                self.listener.begin(again=self._began_at == self.listener.update)  # the pass before it trained nothing
            finally:
                self._beginning = None

    def _caught_up(self) -> None:
        if self.listener:
            self.listener.arrive()
        elif self.loop:
            self.loop.caught_up(self)

    def settle(self) -> None:
        """Come to the saved position if the pass has been opened, now that the job is back at the saved point."""
        saved, current, self.is_awaited = self.resumed, self.current(), False
        if saved and saved["served"] is None:
            restore_order([self.loader], saved["order"])
        elif current and current.resumed:
            self._read_again(current, current.resumed["served"])
            current.resumed = None
        elif saved and not self._cycled and not (current and current.position["order"] == saved["order"]):
            return
        elif saved and current and current.position["served"] != saved["served"]:
            resumes.tell(f"`{self.name}` goes on from a later batch")
        self.resumed = None

    def catch_up(self, opened: TrackedIterator) -> list[Any]:
        """Read again the batches that a resumed epoch had given. Return the next of them, if the job is to hold it."""
        assert opened.resumed
        served, leads = opened.resumed["served"], opened.resumed.get("leads", {})
        lead = self.loop.lead_of(self, leads) if self.loop and self.is_awaited else 0
        if lead is None:
            opened.resumed = None
            return []
        if lead and opened.position["served"] < served:
            return [self._read_again(opened, max(served - lead, opened.position["served"]) + 1, keeps_last=True)]
        self._read_again(opened, served)
        opened.resumed = None
        self._caught_up()
        return []

    def _read_again(self, opened: TrackedIterator, count: int, keeps_last: bool = False) -> Any:
        """Read a resumed pass up to `count` batches, leaving the generators as they are, and return the last batch."""
        saved, position, outside, batch = opened.resumed, opened.position, generators.capture(), None
        assert saved
        recent = {**saved.get("recent", {}), 0: saved["first"]}
        if saved.get("is_cycled") and not position["served"]:
            kept = [each for user in gc.get_referrers(opened) if type(user) is cycle for each in gc.get_referents(user)]
            opened.repeats = next((each for each in kept if type(each) is list), None)
        position["served"] = count if "own" in saved else position["served"]
        while (done := position["served"]) < count:
            if recent.get(done):
                generators.restore(packing.unpack(recent[done]))
            if done and opened.repeats is None and (unseen := min(count, saved["served"] - LOOK_AHEAD) - done - 1) > 0:
                dispatches = type(self.loader).__name__ == "DataLoaderDispatcher"  # all ranks must then fetch alike
                replay(opened.iterator, unseen, self._is_indexed and not dispatches)
                position["served"] += unseen
                continue
            batch = replay(map(TrackedIterator.fetch, [opened]), 1, may_skip=False)
            if opened.repeats is not None and not (keeps_last and position["served"] == count):
                opened.repeats.append(batch)
        if count >= saved["served"]:
            self._compare(opened, saved)
        generators.restore(outside)
        return batch

    def _compare(self, opened: TrackedIterator, saved: dict[str, Any]) -> None:
        """Tell if the pass that has been read again is not the saved one, and go on counting from there."""
        is_other = "own" not in saved and saved.get("checksum") not in (None, opened.position["checksum"])
        if is_other or (saved.get("is_cycled") and saved.get("recent")):
            resumes.tell(f"`{self.name}` gave other data when it was read again, so samples may repeat or be left out")
        elif not saved["served"] and packing.unpack(saved["order"])[2] == [True]:
            resumes.tell(*caveats_of(base_of(self.loader)))  # No batch is there to show whether they draw any.
        opened.position.update({key: value for key, value in saved.items() if key not in ("own", "leads")})
        if saved.get("is_cycled"):
            self.note_cycle(opened)

    def may_have_batch(self, opened: TrackedIterator) -> bool:
        return self._length is None or opened.position["served"] < self._length

    def before_fetch(self, opened: TrackedIterator) -> Callable[[], None] | None:
        """Record that a batch is about to be fetched, which may begin a step. Return what to call once it has come."""
        position, begun = opened.position, None
        if opened.is_secondary and self.current() is None:
            self.adopt(opened)
        if self.loop:
            begun = self.loop.prepare_fetch(self, opened)
        elif self.listener and not opened.is_secondary and self.may_have_batch(opened):
            begun = self.listener.prepare_begin()
        if begun and self._length is not None:  # Of a stream, the pass may be over, and the step with it.
            begun = begun()
        self._fetches += 1
        is_watched = self._fetches <= FETCHES_WATCHED or not self._fetches & (self._fetches - 1)
        if position["served"] and (getattr(base_of(self.loader), "num_workers", 0) or not (self._draws or is_watched)):
            return begun or None
        return self._note_draws(position, begun or None)

    def _note_draws(self, position: dict[str, Any], begun: Callable[[], None] | None) -> Callable[[], None]:
        """Keep the generators as they are before a fetch, so that reading its batch again makes the same draws."""
        served, before = position["served"], packing.pack(generators.capture())[0]

        def fetched() -> None:
            if begun:
                begun()
            if not served:
                position["first"] = before
            elif self._draws or packing.pack(generators.capture())[0] != before:
                kept = {at: state for at, state in position["recent"].items() if at >= served - LOOK_AHEAD}
                self._draws, position["recent"] = True, {**kept, served: before}

        return fetched


def _patch(kind: Any) -> None:
    stock = kind.__iter__

    def opening(loader: Any) -> Any:
        data_position = _tracked.get(id(loader)) if type(loader) is kind else None
        return data_position.open(stock) if data_position else stock(loader)

    hooks.replace(kind, "__iter__", opening)
    progress.never_compile(opening.__code__)
    _patched.add(kind)
