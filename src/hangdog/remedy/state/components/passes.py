"""Reads what decides a loader's next pass over its data, sets that again, and reads a pass up to a batch.

Reading the batches, rather than skipping their indices, also brings the workers' generators and any stream to where
they were. That could take as long as the epoch has, so an indexed dataset gets `REPLAY_S`, and the rest is skipped.
"""

from __future__ import annotations

import ctypes
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from ....probe import hooks
from ..errors import CannotResume
from ..tensors import packing
from ..tracking import frames, resumes, starting_step
from . import generators

REPLAY_S = 20.0
LOOK_AHEAD = 2  # batches that a wrapper, such as Accelerate's, may hold
CHECKED_BYTES = 1024
_WRAPPED = ("base_dataloader", "_dataloader")
_LINKS = (*_WRAPPED, "batch_sampler", "sampler", "dataset")
_MORE_LINKS = ("loader", "dataloader", "iterable", "collate_fn")  # Their owners come last, as format 2 has none.
EPOCH_COUNTS = ("epoch", "_epoch", "iteration", "_num_iter_calls")

_latest: Callable[[], Any] = lambda: None  # noqa: E731  the iterator that a DataLoader gave last


def note_iterator(iterator: Any, *_: object) -> None:
    global _latest
    _latest = weakref.ref(iterator)
    iterator._hangdog_order = packing.bytes_of(torch.get_rng_state())  # from which it is about to shuffle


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
