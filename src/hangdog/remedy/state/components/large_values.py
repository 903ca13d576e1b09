"""Follows those of a job's values that are too large to put into each capture, such as a replay buffer or a history.

A capture only has a *stamp* of each: its length, its version or a few of its numbers. The value is read when a save is
due, and the stamp tells whether it is still as it was at the capture. A list that has only grown is cut back.
A value of middling size is copied in memory instead.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ....probe.objects import is_a
from ..tensors import packing, samples
from ..tracking import weight_checks

KEPT_ALIVE = 1 << 22  # bytes of a tensor that may outlive its variable, for a few steps
MOST_SAVED, MOST_SUMMED = 1 << 30, 1 << 24  # bytes of all such values, and of one whose checksum is taken whole
MOST_COPIED, MOST_ITEMS_COPIED = 1 << 20, 20_000  # of one that has no version, and so is copied once it has changed
_COPIED = (list, dict, set, collections.deque)
CAPTURES_KEPT, PROBES, PROBE_BYTES = 8, 4, 64


class _Followed:
    """Holds one large value, weakly where it is a tensor, an array or a module that could take much memory."""

    def __init__(self, value: Any, serial: int, is_original: bool) -> None:
        self.serial, self.is_original, self.seen = serial, is_original, 0
        self.ref: Callable[[], Any] = (lambda: value) if is_container(value) else weakref.ref(value)
        is_kept = _is_tensor_or_array(value) and not is_original and _size_of(value) <= KEPT_ALIVE
        self.kept = (value.detach() if isinstance(value, torch.Tensor) else value) if is_kept else None
        self.first_stamp = stamp_of(value)
        self.checksum = _checksum(value) if is_original else None
        self.has_changed = not is_original
        self.stands_for_original = is_original

    def value(self) -> Any:
        return self.ref() if self.kept is None else self.kept

    def may_change_unseen(self) -> bool:
        """Return whether the value is known to change in ways that its stamp does not always show."""
        value, is_restamped = self.value(), stamp_of(self.value()) != self.first_stamp
        if isinstance(value, list) or (tensors_of(value) and is_restamped):
            return not is_restamped and self.is_original and self.has_changed
        return self.has_changed if self.is_original else is_restamped


class LargeValues:
    """Gives each large value a serial number, by which a capture refers to it."""

    def __init__(self) -> None:
        self._followed: dict[int, _Followed] = {}  # by serial
        self._by_id: dict[int, _Followed] = {}
        self._serials, self._captures = itertools.count(), 0

    def tree(self, value: Any, is_original: bool, hides_unchanged: bool) -> list[Any] | None:
        """Return what a capture holds of this value, or None for a baseline or if it is hidden."""
        each = self._by_id.get(id(value))
        if not each or each.ref() is not value:
            each = self._by_id[id(value)] = _Followed(value, next(self._serials), is_original)
            self._followed[each.serial] = each
        each.seen, stamp = self._captures, stamp_of(value)
        each.has_changed = each.has_changed or stamp != each.first_stamp
        if is_original or (hides_unchanged and not each.has_changed):
            return None
        if each.has_changed and not (hides_unchanged or tensors_of(value)) and (copied := _copy_of(value)) is not None:
            own, each = each, _Followed(copied, next(self._serials), is_original=False)
            each.kept, each.seen, each.stands_for_original = copied, self._captures, own.is_original
            self._followed[each.serial] = each
        return ["large", each.serial, (stamp, each.has_changed, getattr(value, "grad_fn", None) is not None)]

    def next_capture(self) -> None:
        self._captures += 1
        if self._followed and not self._captures % 2:
            self._forget(lambda each: not each.is_original and each.seen < self._captures - CAPTURES_KEPT)

    def _forget(self, is_stale: Callable[[_Followed], bool]) -> None:
        self._followed = {serial: each for serial, each in self._followed.items() if not is_stale(each)}
        self._by_id = {key: each for key, each in self._by_id.items() if each.serial in self._followed}

    def review(self, on_device: bool) -> None:
        """Find the values that have changed with no sign in their stamps. `on_device` allows a wait for the GPU."""
        for each in list(self._followed.values()):
            value = each.value()
            if not each.has_changed and value is not None and (on_device or all(t.is_cpu for t in tensors_of(value))):
                each.has_changed = _checksum(value) != each.checksum

    def saved(self) -> dict[int, Any]:
        """Return each changed value that is plain data, by serial: with its stamp, whether that can be trusted, and
        whether the job had the value before its loop."""
        found, room = {}, MOST_SAVED
        for each in list(self._followed.values())[::-1]:
            if (value := each.value()) is not None and each.has_changed:
                plain = tensors_of(value) if isinstance(value, torch.nn.Module) else value
                size = _size_of(value) if _is_tensor_or_array(value) else sum(map(_size_of, tensors_of(value)))
                if size <= room and packing.is_plain(plain):
                    found[each.serial] = plain, stamp_of(value), not each.may_change_unseen(), each.stands_for_original
                    room -= size
        return found


def _copy_of(value: Any) -> Any:
    """Return a copy of an array or a container that is quick to make, or None. A container's items are not copied."""
    if is_container(value):
        return value.copy() if type(value) in _COPIED and len(value) <= MOST_ITEMS_COPIED else None
    return value.copy() if is_a(value, "numpy", "ndarray") and value.nbytes <= MOST_COPIED else None


def is_container(value: Any) -> bool:
    return isinstance(value, (list, tuple, dict, set, collections.deque))


def _is_tensor_or_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_a(value, "numpy", "ndarray")


def _size_of(value: Any) -> int:
    return int(value.numel() * value.element_size() if isinstance(value, torch.Tensor) else value.nbytes)


def tensors_of(value: Any) -> list[Any]:
    """Return the tensors that a value consists of: itself, a module's state, or those of a list or a dict."""
    if isinstance(value, torch.nn.Module):
        parts = list(torch.nn.Module.modules(value))
        buffers = (b for m in parts for key, b in m._buffers.items() if key not in m._non_persistent_buffers_set)
        return [*torch.nn.Module.parameters(value), *(each for each in buffers if each is not None)]
    items = dict.values(value) if isinstance(value, dict) else value if is_container(value) else [value]
    is_of_tensors = isinstance(next(iter(items), None), torch.Tensor)
    return [each for each in items if isinstance(each, torch.Tensor)] if is_of_tensors else []


def stamp_of(value: Any) -> Any:
    """Return a small sign of a value's contents, which costs no walk over it and no wait for a GPU."""
    if isinstance(value, torch.Tensor):
        version = 0 if value.is_inference() else value._version
        is_readable = value.is_cpu and samples.is_dense(value) and value.is_contiguous() and value.data_ptr()
        return version, _probe(value.data_ptr(), _size_of(value)) if is_readable else 0
    if is_a(value, "numpy", "ndarray"):
        return zlib.crc32(value.flat[:: value.size // 64 + 1].tobytes())
    if isinstance(value, (list, tuple, collections.deque)):
        return len(value), [_sign_of(value[index]) for index in (0, len(value) // 2, -1) if value]
    items = tensors_of(value) if isinstance(value, torch.nn.Module) else value
    ends = dict.values(items) if isinstance(items, dict) else [] if isinstance(items, set) else items
    return len(items), [_sign_of(each) for order in (iter, reversed) for each in itertools.islice(order(ends), 1)]


def _sign_of(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return stamp_of(item)
    return repr(item)[:64] if type(item) in (bool, int, float, str) else None


def _probe(address: int, size: int) -> int:
    length = min(size, PROBE_BYTES)
    starts = (address + (size - length) * number // (PROBES - 1) for number in range(PROBES))
    return zlib.crc32(b"".join(ctypes.string_at(start, length) for start in starts))


def _checksum(value: Any) -> int:
    """Return a checksum of a value, or of a sample of a very large one. Of a container, only its items' identity."""
    if is_a(value, "numpy", "ndarray"):
        return zlib.crc32((value if value.nbytes <= MOST_SUMMED else value.flat[:: value.size >> 16]).tobytes())
    if isinstance(value, torch.Tensor) and value.is_cpu and _size_of(value) <= MOST_SUMMED:
        return zlib.crc32(packing.bytes_of(value.detach().contiguous()))
    if tensors := tensors_of(value):
        return weight_checks.digest([each.detach() for each in tensors])
    items = dict.values(value) if isinstance(value, dict) else value if is_container(value) else ()
    return hash(tuple(map(id, itertools.islice(items, MOST_SUMMED >> 4))))
