"""Saves and restores a loader's position in the data.

A pass over the data is begun again from the random generators that it began with, and read up to the saved position.
Reading the batches, rather than skipping their indices, also brings the workers' generators and any stream to where
they were. That could take as long as the epoch has, so an indexed dataset gets `REPLAY_S`, and the rest is skipped.
The last batch is compared with the one that the last attempt had.
"""

from __future__ import annotations

import ctypes
import gc
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, Protocol

import torch

from ....probe import hooks, progress
from ..errors import CannotResume
from ..tensors import packing
from ..tracking import frames, resumes, starting_step
from . import epoch_order, generators
from .kinds import Component

REPLAY_S = 20.0
LOOK_AHEAD = 2  # batches that a wrapper, such as Accelerate's, may hold
CHECKED_BYTES, FETCHES_WATCHED = 1024, 8
_WRAPPED = ("base_dataloader", "_dataloader")
_LINKS = (*_WRAPPED, "batch_sampler", "sampler", "dataset")
_MORE_LINKS = ("loader", "dataloader", "iterable", "collate_fn")  # Their owners come last, as format 2 has none.
EPOCH_COUNTS = ("epoch", "_epoch", "iteration", "_num_iter_calls")

_tracked: dict[int, DataPosition] = {}  # by the id of the loader, which its DataPosition keeps alive
_patched: set[type] = set()
_latest: Callable[[], Any] = lambda: None  # noqa: E731  the iterator that a DataLoader gave last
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
    def note(iterator: Any, *_: object) -> None:
        global _latest
        _latest = weakref.ref(iterator)
        iterator._hangdog_order = packing.bytes_of(torch.get_rng_state())  # from which it is about to shuffle

    def keep(batch: Any, iterator: Any) -> None:
        if _loaded is None:  # The job has made this loader after its call of `resume`.
            iterator._hangdog_checksum = checksum_of(batch)
        else:
            _loaded[:] = [batch]

    hooks.observe(torch.utils.data.DataLoader, "__iter__", after=note)
    hooks.observe(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", after=keep)


def owners_of(loader: Any) -> list[Any]:
    """Return the loader, its samplers and its dataset, any of which may hold a generator or an epoch count."""
    first = _linked(loader, _LINKS)
    return first + [each for each in _linked(loader, _LINKS + _MORE_LINKS) if id(each) not in set(map(id, first))]


def _linked(owner: Any, links: tuple[str, ...], depth: int = 5) -> list[Any]:
    held = [getattr(owner, "__dict__", {}).get(link) for link in links] if depth else []
    return [owner, *(inner for each in held if hasattr(each, "__dict__") for inner in _linked(each, links, depth - 1))]


def base_of(loader: Any) -> Any:
    held = getattr(loader, "__dict__", {})
    return next((base_of(held[link]) for link in _WRAPPED if held.get(link) is not None), loader)


def is_indexed(loader: Any) -> bool:
    return bool(getattr(base_of(loader), "_dataset_kind", None) == torch.utils.data.dataloader._DatasetKind.Map)


def signature_of(loader: Any) -> str:
    """Return a description of the loader's length, which must be the same in the job that resumes."""
    if not is_indexed(loader):
        return "a stream"
    return f"{hooks.attempt(len, loader)} batches from {hooks.attempt(len, loader.dataset)} samples"


def caveats_of(loader: Any) -> list[str]:
    persistent = getattr(loader, "persistent_workers", False)
    return ["after the first epoch, persistent workers go on with other random numbers"] if persistent else []


def _counts_of(owner: Any) -> dict[str, Any]:
    """Return an owner's epoch count. Of a sampler or a stream that the job has defined, return all its numbers."""
    held = getattr(owner, "__dict__", {})
    is_jobs = hasattr(type(owner), "__iter__") and frames.is_jobs_class(type(owner))
    return {key: held[key] for key in (held if is_jobs else EPOCH_COUNTS) if type(held.get(key)) in (int, float)}


def order_of(loaders: list[Any], owners: list[Any] | None = None, with_shared: bool = True) -> bytes:
    """Return as bytes the random generator states and epoch counts that decide these loaders' next shuffle."""
    own = []
    for owner in owners or [owner for loader in loaders for owner in owners_of(loader)]:
        generator = getattr(owner, "__dict__", {}).get("generator")
        own.append((generator.get_state() if isinstance(generator, torch.Generator) else None, _counts_of(owner)))
    have_workers = [getattr(base_of(loader), "_iterator", None) is not None for loader in loaders]
    return packing.pack((generators.capture() if with_shared else None, own, have_workers))[0]


def restore_order(loaders: list[Any], order: bytes) -> None:
    """Restore saved random generator states and epoch counts, so that the loaders' next epoch has the saved order."""
    shared, own, have_workers = packing.unpack(order)
    for base, has_workers in zip(map(base_of, loaders), have_workers):
        if has_workers and getattr(base, "persistent_workers", False) and base._iterator is None:
            base._iterator = base._get_iterator()  # their start draws a seed, which a later pass does not
    for owner, (generator, counts) in zip((owner for loader in loaders for owner in owners_of(loader)), own):
        if generator is not None and getattr(owner, "generator", None) is not None:
            owner.generator.set_state(generator)
        if counts:
            vars(owner).update(counts)
    if shared:
        generators.restore(shared)


def replay(iterator: Any, batches: int, may_skip: bool, on_skip: Callable[[int], None] = lambda _: None) -> Any:
    """Read and discard this many batches, and return the last. With `may_skip`, skip by index once that is slow."""
    deadline, batch, left = time.monotonic() + REPLAY_S, None, batches
    while left:
        try:
            batch, left = next(iterator), left - 1
        except StopIteration:
            raise CannotResume(f"the data ends after {batches - left} batches, and had {batches} before") from None
        if may_skip and time.monotonic() > deadline and (source := _latest()) is not None:
            fetched_ahead = getattr(source, "_send_idx", 0) - getattr(source, "_rcvd_idx", 0) + LOOK_AHEAD
            skipped, may_skip = max(0, left - fetched_ahead), False
            deque(islice(source._sampler_iter, skipped), maxlen=0)
            left -= skipped
            on_skip(skipped)
            if skipped and source._num_workers:
                resumes.tell("some batches were skipped unread, so this epoch's workers draw other random numbers")
    return batch


def checksum_of(batch: Any) -> int:
    """Return a checksum of the middle of the batch's first tensors that are on the CPU."""
    found = 0
    for each in islice((each for each in starting_step.nested_values(batch) if type(each) is torch.Tensor), 2):
        if each.is_cpu and each.layout == torch.strided and each.is_contiguous():
            size = each.numel() * each.element_size()
            start = max(0, size - CHECKED_BYTES) // 2
            found = zlib.crc32(ctypes.string_at(each.data_ptr() + start, min(size, CHECKED_BYTES)), found)
    return found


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
