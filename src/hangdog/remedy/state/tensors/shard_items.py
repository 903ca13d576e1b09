"""Converts tensors to the items of a shard file, and back. Neither way takes a collective or launches a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import CannotSave
from ..store.shards import Shard, ShardItem
from . import packing, samples, wrappers
from .device import STAGING_BYTES, in_memory, raw_bytes, to_host
from .replicas import is_sharded

Check = Callable[[Any], None]  # is given a tensor's floating-point numbers on the CPU, some at a time


def items_of(key: str, tensor: Any, check: Check | None = None) -> Iterator[ShardItem]:
    """Yield a tensor's item, and then those of the tensors inside a quantised one, under the keys `KEY#NAME`."""
    yield item_of(key, tensor, check)
    for name, inner in wrappers.inner_tensors(samples.local(tensor)).items():
        yield from items_of(f"{key}#{name}", inner, check)


def item_of(key: str, tensor: Any, check: Check | None = None) -> ShardItem:
    """Return a tensor's metadata and bytes for a checkpoint file; of a DTensor, this rank's piece and its offsets."""
    piece = samples.local(tensor)
    if not (samples.is_dense(piece) or wrappers.is_wrapper(piece)):
        raise CannotSave(f"`{key}` is a {type(piece).__name__} with layout {piece.layout}, whose bytes cannot be read")
    facts: dict[str, Any] = {"on_host": piece.is_cpu, "shape": list(piece.shape), "stride": list(piece.stride())}
    if is_sharded(tensor):
        facts.update(whole=list(tensor.shape), layout=layout_of(tensor), offsets=offsets_of(tensor))
    if inner := list(wrappers.inner_tensors(piece)):
        facts.update(inner=inner)
    if wrappers.is_wrapper(piece):  # A weight is loaded in place, so it need not be built again.
        return ShardItem(key, facts, [] if isinstance(tensor, torch.nn.Parameter) else [wrappers.recipe_of(piece)])
    has_numbers = (piece.is_floating_point() or piece.is_complex()) and not wrappers.is_packed(piece)
    facts.update(dtype=packing.dtype_name(piece.dtype))
    return ShardItem(key, facts, chunks_of(piece, check if has_numbers else None))


def memory_of(tensor: Any) -> object:
    """Return a key that is equal for tensors which view the same memory in the same way, as tied weights do."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def layout_of(tensor: Any) -> str:
    """Return a DTensor's shape, placements and mesh as text, by which two layouts can be compared."""
    return f"{list(tensor.shape)} as {list(tensor.placements)} over {list(tensor.device_mesh.shape)}"


def offsets_of(tensor: Any) -> list[int] | None:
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
    """Return the bytes of storage that the tensor spans on this rank, with any tensors inside it."""
    return sum(map(_span, wrappers.leaves(tensor)))


def _span(piece: Any) -> int:
    if piece.layout != torch.strided or not piece.numel():
        return 0
    return int(piece.element_size() * (1 + sum((size - 1) * step for size, step in zip(piece.shape, piece.stride()))))


def chunks_of(piece: Any, check: Check | None = None) -> Iterator[Any]:
    """Yield the bytes of an ordinary tensor, from its first element to its last, as buffers on the CPU."""
    start, size = piece.storage_offset() * piece.element_size(), _span(piece)
    raw = raw_bytes(piece)[start : start + size]
    if len(raw) < size:
        raise CannotSave("the memory of one of its tensors has been freed")
    has_gaps = size > piece.numel() * piece.element_size()  # What lies in them is not the tensor's.
    length = size if has_gaps else STAGING_BYTES
    for offset in range(0, size, length):
        chunk = to_host(raw[offset : offset + length])
        if check:
            numbers = chunk.view(piece.dtype)
            check(numbers.as_strided(piece.shape, piece.stride()) if has_gaps else numbers)
        yield in_memory(chunk)


def view_of(shard: Shard, key: str) -> Any:
    """Return the tensor that is stored under this key, on the CPU and without copying it from the mapped file."""
    facts, data = shard.index[key], shard[key]
    dtype = getattr(torch, facts["dtype"])
    if not data:
        return torch.empty(facts["shape"], dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).as_strided(facts["shape"], facts["stride"])
