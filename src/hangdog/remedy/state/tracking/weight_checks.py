"""Tells whether the weights are still those that the last step left, by the samples that `steps` took of them.

Some jobs change weights after every step, to clip or normalise them, and train on from the result. A change of weights
that were seen to change so is let through, provided that some others are as the step left them. An EMA or the average
of a schedule-free optimizer that is swapped in for validation changes them all.

Holes: a change that spares every sampled number.
"""

from __future__ import annotations

import zlib
from typing import Any

from ..errors import CannotSave
from ..tensors import packing, samples
from ..tensors.device import fences, in_memory, raw_bytes, to_host
from .steps import OptimizerRecord

COMPARED_TENSORS, COMPARED_BYTES = 64, 4096


def caveats(records: dict[Any, OptimizerRecord]) -> list[str]:
    """Return warnings if the job changed some weights since its last step; raise CannotSave if it swapped them."""
    checked, changed, habitual = set(), set(), set()
    stepped_later: set[int] = set()  # by another optimizer
    for optimizer, record in sorted(records.items(), key=lambda pair: -pair[1].tick):
        taken = (record.next_on_device() or record).samples
        if taken is None:
            raise CannotSave("its weights could not be followed from step to step")
        for index, (weight, sample) in enumerate(zip(record.sampled, taken)):
            if id(weight) in stepped_later:
                continue
            if not to_host(raw_bytes(sample)).view(sample.dtype).float().isfinite().all():
                raise CannotSave("its weights are not finite, so training has diverged")
            checked.add(id(weight))
            if sample_now(weight) != sample_bytes(sample):
                changed.add(id(weight))
                if any(
                    sample_bytes(after[index]) != sample_bytes(before[index])
                    for after, before in record.finished_gaps()
                ):
                    habitual.add(id(weight))
        stepped_later.update(map(id, samples.parameters(optimizer)))
    if changed and (changed - habitual or changed == checked):
        raise CannotSave(
            "the job has changed the weights since its last step, as when an average is swapped in for validation, "
            "so these may not be the trained ones"
        )
    return ["the job changes some weights after each step, and may not have finished doing so"] if changed else []


def sample_now(weight: Any) -> list[int]:
    """Return the bytes of a few evenly spaced elements of a weight, with no kernel, which a stuck GPU cannot run."""
    weight = samples.local(weight)
    (count, step), size, raw = samples.spread(weight), weight.element_size(), raw_bytes(weight)
    starts = (size * (weight.storage_offset() + number * step) for number in range(count))
    return [byte for start in starts for byte in to_host(raw[start : start + size]).tolist()]


def sample_bytes(sample: Any) -> list[int]:
    return list(to_host(raw_bytes(sample)).tolist())


def digest(tensors: list[Any]) -> int:
    """Return a checksum of the first bytes of some of these tensors, by which replicas are compared."""
    found = 0
    for tensor in _compared(tensors):
        dense = samples.is_dense(tensor)
        found = zlib.crc32(
            in_memory(to_host(_head(tensor))) if dense else packing.WholeTensor(tensor).as_bytes(), found
        )
    return found


class QueuedDigest:
    """A checksum like that of `digest`, for which the thread that trains need not wait."""

    def __init__(self, tensors: list[Any]) -> None:
        heads = [_head(tensor) for tensor in _compared(tensors) if samples.is_dense(tensor)]
        self._copies = [head.to("cpu", non_blocking=True, copy=True) for head in heads]
        self._fences = fences(heads)

    def result(self) -> int | None:
        """Return the checksum, or None while a GPU has not come to the copies."""
        if not all(fence.query() for fence in self._fences):
            return None
        return zlib.crc32(b"".join(map(packing.bytes_of, self._copies)))


def _compared(tensors: list[Any]) -> list[Any]:
    return list(map(samples.local, tensors[:: len(tensors) // COMPARED_TENSORS + 1]))


def _head(tensor: Any) -> Any:
    start, size = tensor.storage_offset() * tensor.element_size(), tensor.numel() * tensor.element_size()
    return raw_bytes(tensor)[start : start + min(size, COMPARED_BYTES)]
