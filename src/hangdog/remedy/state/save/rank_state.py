"""Lays out all that one rank saves as shard files, and writes the rank's report of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ....probe import page
from ..components.kinds import StateEntry
from ..store import agreement, journal, shards, states
from ..tensors import packing, replicas, shard_items, wrappers
from ..tracking import weight_checks
from ..tracking.identity import TrainingIdentity
from .captures import Capture
from .finite import FiniteCheck


class RankState:
    """The tensors and values that one rank saves at one step, in groups whose values are held by the same ranks."""

    def __init__(self, identity: TrainingIdentity, update: int, groups: dict[str, list[StateEntry]]) -> None:
        self.values = {group: _flattened(entries) for group, entries in groups.items()}
        self._extras = {entry.key for entries in groups.values() for entry in entries if entry.is_extra}
        self._finite = FiniteCheck()
        self.report: dict[str, Any] = {"rank": identity.rank, "training": identity.number, "update": update}
        self.signature: dict[str, str] = {}
        self.captures: list[Capture] = []
        self.frozen: list[Any] = []  # the weights that have not changed since the start
        self.verify: Callable[[], None] = lambda: None  # raises if the job has changed the values during the write

    @property
    def size(self) -> int:
        return sum(_size(values.values()) for values in self.values.values())

    @functools.cached_property
    def digests(self) -> dict[str, int]:
        """A checksum of a sample of each group's tensors, by which replicas are compared. This reads the device."""
        return {group: weight_checks.digest(self.compared_tensors(group)) for group in self.values}

    @property
    def files(self) -> dict[str, str]:
        """A file name for each whole group, as a snapshot has them. Replicas that have not drifted give the same."""
        stems = (
            f"rank-{self.report['rank']}-own-{index}" if group.startswith(agreement.OWN) else group
            for index, group in enumerate(self.values)
        )
        pairs = zip(stems, self.digests.items())
        return {group: f"{stem}-{self.report['update']}-{digest:x}.shard" for stem, (group, digest) in pairs}

    def compared_keys(self, keys: Iterable[str]) -> list[str]:
        """Return those of these keys on whose values replicas must agree."""
        return [key for key in keys if key.partition("#")[0] not in self._extras]

    def compared_tensors(self, group: str) -> list[Any]:
        """Return the plain tensors of a group on which its replicas must agree."""
        values = (self.values[group][key] for key in self.compared_keys(self.values[group]))
        return [leaf for value in filter(torch.is_tensor, values) for leaf in wrappers.leaves(value)]

    def items(self, group: str, keys: Iterable[str] | None = None) -> Iterator[shards.ShardItem]:
        """Yield the items of a group, or of these keys in it, for one file. A tensor under several is stored once."""
        first_keys: dict[object, str] = {}
        for key in self.values[group] if keys is None else keys:
            if not torch.is_tensor(value := self.values[group][key]):
                yield shards.ShardItem(key, {}, [value])
            elif (first := first_keys.setdefault(shard_items.memory_of(value), key)) != key:
                yield shards.ShardItem(key, {"tied_to": first}, [])
            else:
                yield from shard_items.items_of(key, value, self._finite.of(key, value))

    def dispensable_groups(self, trained: list[Any]) -> list[str]:
        """Return the groups without which a state is still of use: this rank's own, with no weight that is trained."""
        weights = set(map(id, trained))
        own = (group for group in self.values if group.startswith(agreement.OWN))
        return [group for group in own if weights.isdisjoint(map(id, self.values[group].values()))]

    def announce_size(self, frozen: list[Any]) -> None:
        """Tell the supervisor this rank's share of the bytes that a save writes first, and of the frozen weights."""
        later, whole, of_frozen = set(map(id, frozen)), 0, 0
        for group, values in self.values.items():
            whole += _size(values.values()) // replicas.count_of(group)
            of_frozen += _size(each for each in values.values() if id(each) in later) // replicas.count_of(group)
        page.note(state_bytes=(whole - of_frozen, of_frozen))

    def publish(self, folder: Path, files: dict[str, list[str]], durable: bool = True) -> None:
        """Write this rank's small state, then a JSON file that tells the supervisor that its files are complete."""
        signature = journal.JournalEntry(journal.SIGNATURE, 0, 0, 0, journal.as_json(self.signature))
        report = {**self.report, "files": files, "digests": self.digests, "nan": self._finite.with_nan}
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


def _size(values: Iterable[Any]) -> int:
    tensors = {shard_items.memory_of(each): each for each in values if torch.is_tensor(each)}
    return sum(map(shard_items.size_of, tensors.values()))
