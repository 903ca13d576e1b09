"""Lays out all that one rank saves as shard files, and writes the rank's report of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..components.kinds import StateEntry
from ..store import agreement, journal, shards, states
from ..tensors import packing, shard_items
from ..tracking import weight_checks
from ..tracking.identity import TrainingIdentity
from .captures import Capture


class RankState:
    """The tensors and values that one rank saves at one step, in groups that each become one checkpoint file.

    The values of a group are held by the same ranks. Replicas give its file the same name, so only one writes it.
    """

    def __init__(self, identity: TrainingIdentity, update: int, groups: dict[str, list[StateEntry]]) -> None:
        self._groups = {group: _flattened(entries) for group, entries in groups.items()}
        held = [value for values in self._groups.values() for value in values.values() if torch.is_tensor(value)]
        self.size = sum(map(shard_items.size_of, held))
        self.digests = {group: _digest(entries) for group, entries in groups.items()}
        self.files = {}
        for index, (group, digest) in enumerate(self.digests.items()):
            stem = f"rank-{identity.rank}-own-{index}" if group.startswith(agreement.OWN) else group
            self.files[group] = f"{stem}-{update}-{digest:x}.shard"  # Replicas that have drifted each write their own.
        self.report: dict[str, Any] = {"rank": identity.rank, "training": identity.number, "update": update}
        self.report.update(files=self.files, digests=self.digests)
        self.signature: dict[str, str] = {}
        self.captures: list[Capture] = []
        self.verify: Callable[[], None] = lambda: None  # raises if the job has changed the values during the write

    def items(self, group: str) -> Iterator[shards.ShardItem]:
        """Yield the items to write to one group's checkpoint file. A tensor under several keys is stored once."""
        first_keys: dict[object, str] = {}
        for key, value in self._groups[group].items():
            if not torch.is_tensor(value):
                yield shards.ShardItem(key, {}, [value])
            elif (first := first_keys.setdefault(_memory_of(value), key)) != key:
                yield shards.ShardItem(key, {"tied_to": first}, [])
            else:
                yield shard_items.item_of(key, value)

    def publish(self, folder: Path, durable: bool = True) -> None:
        """Write this rank's small state, then a JSON file that tells the supervisor that its files are complete."""
        signature = journal.JournalEntry(journal.SIGNATURE, 0, 0, 0, journal.as_json(self.signature))
        copies = [
            shard_items.item_of(f"{capture.entry.key}#{index}", copy)
            for capture in self.captures
            for index, copy in enumerate(capture.copies)
        ]
        states.publish(folder, self.report, [signature, *(each.entry for each in self.captures)], copies, durable)


def _flattened(entries: list[StateEntry]) -> dict[str, Any]:
    """Return the entries as tensors and bytes, by key. The nth tensor within a nested value gets the key `KEY#n`."""
    found = {}
    for entry in entries:
        if torch.is_tensor(entry.value):
            found[entry.key] = entry.value
        else:
            found[entry.key], held = packing.pack(entry.value, inline=False)
            found.update({f"{entry.key}#{index}": tensor for index, tensor in enumerate(held)})
    return found


def _digest(entries: list[StateEntry]) -> int:
    values = _flattened([entry for entry in entries if not entry.is_extra]).values()
    return weight_checks.digest(list(filter(torch.is_tensor, values)))


def _memory_of(tensor: Any) -> object:
    """Return a key that is equal for tensors which view the same memory in the same way, as tied weights do."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
