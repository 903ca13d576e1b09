"""Saves and restores a loader's position in the data.

A pass over the data is begun again from the random generators that it began with, and read up to the saved position.
Reading the batches, rather than skipping their indices, also brings the workers' generators and any stream to where
they were. That could take as long as the epoch has, so an indexed dataset gets `REPLAY_S`, and the rest is skipped.
"""

from __future__ import annotations

import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, Protocol

import torch

from ....probe import hooks, progress
from ...notices import say
from ..errors import CannotResume
from ..tensors import packing
from ..tensors.device import in_memory
from ..tracking import starting_step
from . import generators
from .kinds import Component

REPLAY_S = 20.0
LOOK_AHEAD = 2  # batches that a wrapper, such as Accelerate's, may hold
_LINKS = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_COUNTS = ("epoch", "_epoch", "iteration")

_tracked: dict[int, DataPosition] = {}  # by the id of the loader, which its DataPosition keeps alive
_patched: set[type] = set()
_latest: Callable[[], Any] = lambda: None  # noqa: E731  the iterator that a DataLoader gave last


class StepListener(Protocol):
    """An object that a training DataLoader notifies when a new training step begins."""

    update: int

    def arrive(self) -> None: ...
    def begin(self, again: bool = False) -> None: ...
    def prepare_begin(self) -> Callable[[], None]: ...


def install() -> None:
    def note(iterator: Any, *_: object) -> None:
        global _latest
        _latest = weakref.ref(iterator)

    hooks.observe(torch.utils.data.DataLoader, "__iter__", after=note)


def _owners(loader: Any, depth: int = 4) -> list[Any]:
    """Return the loader, its samplers and its dataset, any of which may hold a generator or an epoch count."""
    linked = [getattr(loader, "__dict__", {}).get(link) for link in _LINKS] if depth else []
    return [loader, *(owner for each in linked if hasattr(each, "__dict__") for owner in _owners(each, depth - 1))]


def _base(loader: Any) -> Any:
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def is_indexed(loader: Any) -> bool:
    return bool(getattr(_base(loader), "_dataset_kind", None) == torch.utils.data.dataloader._DatasetKind.Map)


def signature_of(loader: Any) -> str:
    """Return a description of the loader's length, which must be the same in the job that resumes."""
    if not is_indexed(loader):
        return "a stream"
    return f"{hooks.attempt(len, loader)} batches from {hooks.attempt(len, loader.dataset)} samples"


def caveats_of(loader: Any) -> list[str]:
    persistent = getattr(loader, "persistent_workers", False)
    return ["after the first epoch, persistent workers go on with other random numbers"] if persistent else []


def order_of(loaders: list[Any]) -> bytes:
    """Return as bytes the random generator states and epoch counts that decide these loaders' next shuffle."""
    own = []
    for owner in (owner for loader in loaders for owner in _owners(loader)):
        held = getattr(owner, "__dict__", {})
        generator = held["generator"].get_state() if isinstance(held.get("generator"), torch.Generator) else None
        own.append((generator, {key: held[key] for key in _COUNTS if type(held.get(key)) is int}))
    have_workers = [getattr(_base(loader), "_iterator", None) is not None for loader in loaders]
    return packing.pack((generators.capture(), own, have_workers))[0]


def restore_order(loaders: list[Any], order: bytes) -> None:
    """Restore saved random generator states and epoch counts, so that the loaders' next epoch has the saved order."""
    shared, own, have_workers = packing.unpack(order)
    for base, has_workers in zip(map(_base, loaders), have_workers):
        if has_workers and getattr(base, "persistent_workers", False) and base._iterator is None:
            base._iterator = base._get_iterator()  # their start draws a seed, which a later pass does not
    for owner, (generator, counts) in zip((owner for loader in loaders for owner in _owners(loader)), own):
        if generator is not None and getattr(owner, "generator", None) is not None:
            owner.generator.set_state(generator)
        if counts:
            vars(owner).update(counts)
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
                say("some batches were skipped unread, so this epoch's workers go on with other random numbers")
    return batch


def _digest(batch: Any) -> int | None:
    """Return a checksum of the beginning of the batch's first tensor, or None if it has no tensor."""
    first = next(
        (each for each in starting_step.nested_values(batch) if type(each) is torch.Tensor and each.is_cpu), None
    )
    return None if first is None else zlib.crc32(in_memory(first.flatten()[:256].contiguous().view(torch.uint8)))


class TrackedIterator:
    """Wraps a DataLoader's iterator for one epoch, to count its batches and, on resume, skip to the saved one."""

    def __init__(
        self, data_position: DataPosition, iterator: Any, order: bytes, resumed: dict[str, Any] | None
    ) -> None:
        self._data_position, self.iterator, self.resumed = data_position, iterator, resumed
        self.position: dict[str, Any] = {"order": order, "first": None, "served": 0, "digest": None}
        self.is_over = self.is_secondary = False

    def __iter__(self) -> TrackedIterator:
        return self

    def __len__(self) -> int:
        return len(self._data_position.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "iterator"), name)

    def __next__(self) -> Any:
        if self.resumed:
            self._data_position.catch_up(self)
        fetched = hooks.quietly(self._data_position.before_fetch, self)
        try:
            batch = next(self.iterator)
        except BaseException as error:
            self.is_over = isinstance(error, StopIteration)
            hooks.hide_frame(error)
            raise
        self.position["served"] += 1
        if fetched:
            hooks.quietly(fetched, batch)
        return batch


class DataPosition(Component):
    """Saves and restores how far a DataLoader has got in its current epoch.

    If it has a `listener`, its first fetch after an optimizer update marks the beginning of a step.
    """

    def __init__(self, name: str, loader: Any) -> None:
        super().__init__(name)
        self.loader = loader
        self.listener: StepListener | None = None
        self._is_indexed = is_indexed(loader)
        self._keeps_own_place = hasattr(type(_base(loader)), "state_dict")
        self._current: Callable[[], TrackedIterator | None] = lambda: None
        self._length: int | None = None
        self._began_at = -1  # the update at which the current pass began
        self._beginning: bytes | None = None  # the order of a pass that is about to begin
        self._resumed: dict[str, Any] | None = None

    def start_tracking(self) -> None:
        kind = type(self.loader)
        if kind not in _patched:
            _patch(kind)
        _tracked[id(self.loader)] = self

    def stop_tracking(self) -> None:
        _tracked.pop(id(self.loader), None)

    def signature(self) -> dict[str, str]:
        return {self.name: signature_of(self.loader)}

    def caveats(self) -> list[str]:
        own = self._keeps_own_place and bool(getattr(self.loader, "num_workers", 0))
        return caveats_of(self.loader) + (
            ["a stateful loader's workers go on with other random numbers"] if own else []
        )

    def capture(self) -> Any:
        current = self._current()
        if self._beginning or not current or current.is_over:
            return {"order": self._beginning or order_of([self.loader]), "served": None}
        if self._keeps_own_place:
            return {**current.position, "own": self.loader.state_dict()}
        return current.resumed or current.position

    def restore(self, captured: Any) -> None:
        self._resumed = captured

    def open(self, stock: Callable[[Any], Any]) -> Any:
        """Return a batch-counting iterator for a new epoch, made with `stock`, the loader's own `__iter__`."""
        resumed, self._resumed = self._resumed, None
        outside = generators.capture() if resumed else {}
        if resumed:
            restore_order([self.loader], resumed["order"])
        if resumed and resumed["served"] is None:
            resumed = None
            self.listener.arrive() if self.listener else generators.restore(outside)
        if resumed and "own" in resumed:
            self.loader.load_state_dict(resumed["own"])
        earlier, order = self._current(), hooks.quietly(order_of, [self.loader])
        is_secondary = bool(earlier and not earlier.is_over and earlier.position["served"] != self._length)
        if not (resumed or is_secondary):
            hooks.quietly(self._begin_with_pass, order)
        opened = TrackedIterator(self, stock(self.loader), order, resumed)
        if resumed:
            generators.restore(outside)
        opened.is_secondary = is_secondary  # Its fetches will tell a look at the data from a pass that takes over.
        if not is_secondary:
            self._adopt(opened)
        return opened

    def _adopt(self, opened: TrackedIterator) -> None:
        self._current, opened.is_secondary = weakref.ref(opened), False
        self._length = hooks.attempt(len, self.loader) if self._is_indexed else None
        self._began_at = self.listener.update if self.listener else -1

    def _begin_with_pass(self, order: bytes) -> None:
        if self.listener:
            self._beginning = order
            try:
                self.listener.begin(again=self._began_at == self.listener.update)  # the pass before it trained nothing
            finally:
                self._beginning = None

    def catch_up(self, opened: TrackedIterator) -> None:
        """Read and discard the batches of a resumed epoch that were trained on before the checkpoint."""
        assert opened.resumed
        position, opened.resumed, outside = opened.resumed, None, generators.capture()
        if position["first"]:
            generators.restore(packing.unpack(position["first"]))
        if position.pop("own", None) is None:
            dispatches = type(self.loader).__name__ == "DataLoaderDispatcher"  # all ranks must then fetch alike
            last = replay(opened.iterator, position["served"], self._is_indexed and not dispatches)
            if position["digest"] not in (None, hooks.attempt(_digest, last)):
                say(f"`{self.name}` gave other data when it was read again, so samples may repeat or be left out")
        opened.position = position
        self.listener.arrive() if self.listener else generators.restore(outside)

    def before_fetch(self, opened: TrackedIterator) -> Callable[[Any], None] | None:
        """Record that a batch is about to be fetched, which may begin a step. Return a callback for it, or None."""
        position, listener = opened.position, self.listener
        if opened.is_secondary and self._current() is None:
            self._adopt(opened)
        begun = None
        if listener and not opened.is_secondary and self._length is None:
            begun = listener.prepare_begin()  # if the pass is over, what follows it belongs to the last step
        elif listener and not opened.is_secondary and position["served"] < (self._length or 0):
            listener.begin()
        if not position["served"]:
            position["first"] = packing.pack(generators.capture())[0]
        if self._is_indexed and not begun:
            return None

        def fetched(batch: Any) -> None:
            if begun:
                begun()
            position["digest"] = None if self._is_indexed else _digest(batch)

        return fetched


def _patch(kind: Any) -> None:
    stock = kind.__iter__

    def opening(loader: Any) -> Any:
        data_position = _tracked.get(id(loader)) if type(loader) is kind else None
        return data_position.open(stock) if data_position else stock(loader)

    hooks.replace(kind, "__iter__", opening)
    progress.never_compile(opening.__code__)
    _patched.add(kind)
