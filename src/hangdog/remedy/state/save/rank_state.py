"""Lays out all that one rank saves as shard files, and writes the rank's report of them."""

from __future__ import annotations

import functools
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
        self.entries, self._rank, self._update = groups, identity.rank, update
        self.report: dict[str, Any] = {"rank": identity.rank, "training": identity.number, "update": update}
        self.signature: dict[str, str] = {}
        self.captures: list[Capture] = []
        self.verify: Callable[[], None] = lambda: None  # raises if the job has changed the values during the write

    @functools.cached_property
    def digests(self) -> dict[str, int]:
        """A checksum of each group. Taking it reads the GPU, so it is not for the thread that trains."""
        return {group: weight_checks.digest(self.compared(group)) for group in self.entries}

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of each group's file. Replicas that have drifted each write their own."""
        found = {}
        for index, (group, digest) in enumerate(self.digests.items()):
            stem = f"rank-{self._rank}-own-{index}" if group.startswith(agreement.OWN) else group
            found[group] = f"{stem}-{self._update}-{digest:x}.shard"
        return found

    def compared(self, group: str) -> list[Any]:
        """Return the tensors of a group on which its holders must agree."""
        values = _flattened([entry for entry in self.entries[group] if not entry.is_extra]).values()
        return list(filter(torch.is_tensor, values))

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
        report = {**self.report, "files": self.files, "digests": self.digests}
        states.publish(folder, report, [signature, *(each.whole_entry() for each in self.captures)], durable)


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


def _memory_of(tensor: Any) -> object:
    """Return a key that is equal for tensors which view the same memory in the same way, as tied weights do."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
