"""Converts tensors to the items of a shard file, and back. Neither way takes a collective or launches a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..errors import CannotSave
from ..store.shards import Shard, ShardItem
from . import packing, samples
from .device import STAGING_BYTES, in_memory, raw_bytes, to_host
from .replicas import is_sharded


def item_of(key: str, tensor: Any) -> ShardItem:
    """Return a tensor's metadata and bytes for a checkpoint file; of a DTensor, this rank's piece and its offsets."""
    piece = samples.local(tensor)
    if not samples.is_dense(piece):
        raise CannotSave(f"`{key}` is a {type(piece).__name__} with layout {piece.layout}, whose bytes cannot be read")
    facts: dict[str, Any] = {"dtype": packing.dtype_name(piece.dtype), "on_host": piece.is_cpu}
    facts.update(shape=list(piece.shape), stride=list(piece.stride()))
    if is_sharded(tensor):
        facts.update(whole=list(tensor.shape), layout=layout_of(tensor), offsets=_offsets(tensor))
    return ShardItem(key, facts, _chunks(piece))


def layout_of(tensor: Any) -> str:
    """Return a DTensor's shape, placements and mesh as text, by which two layouts can be compared."""
    return f"{list(tensor.shape)} as {list(tensor.placements)} over {list(tensor.device_mesh.shape)}"


def _offsets(tensor: Any) -> list[int] | None:
    """Return where this rank's piece of a DTensor begins, or None if it is not one block or is a partial sum."""
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    for placement, coordinate, count in zip(
        tensor.placements, tensor.device_mesh.get_coordinate(), tensor.device_mesh.shape
    ):
        if type(placement).__name__ == "Shard":
            axis = placement.dim
            each = -(-sizes[axis] // count)
            start = min(sizes[axis], each * coordinate)
            offsets[axis], sizes[axis] = offsets[axis] + start, min(each, sizes[axis] - start)
        elif not placement.is_replicate():
            return None
    return offsets if sizes == list(samples.local(tensor).shape) else None


def size_of(tensor: Any) -> int:
    """Return the bytes of storage that the tensor spans on this rank, from its first element to its last."""
    piece = samples.local(tensor)
    span = 1 + sum((size - 1) * step for size, step in zip(piece.shape, piece.stride()))
    return int(span * piece.element_size()) if piece.numel() else 0


def _chunks(piece: Any) -> Iterator[Any]:
    start, size = piece.storage_offset() * piece.element_size(), size_of(piece)
    raw = raw_bytes(piece)[start : start + size]
    if len(raw) < size:
        raise CannotSave("the memory of one of its tensors has been freed")
    for offset in range(0, size, STAGING_BYTES):
        yield in_memory(to_host(raw[offset : offset + STAGING_BYTES]))


def view_of(shard: Shard, key: str) -> Any:
    """Return the tensor that is stored under this key, on the CPU and without copying it from the mapped file."""
    facts, data = shard.index[key], shard[key]
    dtype = getattr(torch, facts["dtype"])
    if not data:
        return torch.empty(facts["shape"], dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).as_strided(facts["shape"], facts["stride"])
