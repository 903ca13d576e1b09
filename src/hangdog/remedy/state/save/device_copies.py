"""Has a GPU copy a capture's tensors to the host when it comes to them, so that Python need not wait for it.

They go straight into the journal, where they outlive the process. If the driver will not pin that, they go to pinned
memory of our own, which serves a living rank as well.
"""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any

import torch

from ....probe import hooks
from ..store.journal import HALF_BYTES, JournalWriter, TensorLayout
from ..store.shards import ShardItem
from ..tensors import device, packing

_memories: dict[tuple[int, int], tuple[Any, Any]] = {}  # by pid and slot: the same bytes as a tensor and as a buffer
_turns = itertools.cycle(range(1, 256))  # An earlier copy into the same memory may still be queued, with its flag.


class DeviceCopy:
    """A copy of some small tensors on its way from their GPUs to the journal's next slot."""

    def __init__(self, tensors: list[Any], journal: JournalWriter) -> None:
        """Reserve the memory. Nothing is copied before `start`, so that the slot's old entry can be replaced first."""
        self._by_device: dict[Any, list[Any]] = {tensor.device: [] for tensor in tensors}
        self.layout = TensorLayout([next(_turns)] * len(self._by_device), [{} for _ in tensors])
        end = len(self._by_device)
        for where, pieces in self._by_device.items():
            for tensor, facts in zip(tensors, self.layout.tensors):
                if tensor.device == where:
                    pieces.append(tensor.detach().contiguous().view(-1).view(torch.uint8))
                    facts.update(_facts_of(tensor.dtype, tensor.shape), start=end, end=(end := end + len(pieces[-1])))
        self._target, self._memory = _memory_for(journal, end)
        self._memory[: len(self._by_device)] = bytes(len(self._by_device))

    def start(self) -> None:
        """Queue the copies behind the job's work."""
        start = len(self._by_device)
        for index, ((where, pieces), flag) in enumerate(zip(self._by_device.items(), self.layout.flags)):
            joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            self._target[start : (start := start + len(joined))].copy_(joined, non_blocking=True)
            self._target[index].copy_(device.byte_values(where)[flag], non_blocking=True)
        self._by_device = {}

    @property
    def has_arrived(self) -> bool:
        return self.layout.is_complete(self._memory)

    def items(self, key: str) -> list[ShardItem]:
        return self.layout.items(key, self._memory)


@functools.lru_cache(1024)
def _facts_of(dtype: Any, shape: Any) -> dict[str, Any]:
    stride = torch.empty(shape, device="meta").stride()
    return {"dtype": packing.dtype_name(dtype), "on_host": False, "shape": list(shape), "stride": list(stride)}


def _memory_for(journal: JournalWriter, size: int) -> tuple[Any, Any]:
    """Return pinned memory for the journal's next slot. It is never unpinned, since that would wait for the GPU."""
    key = (os.getpid(), journal.next_slot)
    if key not in _memories or len(_memories[key][1]) < size:
        mapped = hooks.attempt(journal.memory_at, journal.next_slot + HALF_BYTES, size)
        if mapped and device.pin(mapped.obj):
            _memories[key] = torch.frombuffer(mapped, dtype=torch.uint8), mapped
        else:
            own = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            _memories[key] = own, memoryview(device.in_memory(own)).cast("B")
    return _memories[key]
