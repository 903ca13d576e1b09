"""Writes a rank's tensors in parts, so that the ranks which hold the same tensors share the work.

Frozen weights get parts of their own, which hold only checksums. Their bytes follow once the state is complete.
"""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..store import agreement, files, shards, sharing, states
from ..tensors import shard_items
from .rank_state import RankState

PART_BYTES, MOST_PARTS = 64 << 20, 64  # the least size of a part, and the most parts of each kind in one group


class Part(NamedTuple):
    """Names some of the values of one group, which go into one file."""

    group: str
    keys: list[str]
    is_frozen: bool


class PartWriter:
    """Writes those parts of one rank's state that no other rank with the same tensors has taken on."""

    def __init__(self, state: RankState, folder: Path) -> None:
        self._state, self._folder = state, folder
        self._parts = {self._name_of(part): part for group in state.values for part in _split(state, group)}

    def _name_of(self, part: Part) -> str:
        """Return a file name that is the same on all ranks whose tensors seem to be the same."""
        layout = zlib.crc32(repr((part.group, part.is_frozen, self._state.compared_keys(part.keys))).encode())
        stem = "ranks-own" if part.group.startswith(agreement.OWN) else part.group
        return f"{stem}-{self._state.report['update']}-{self._state.digests[part.group]:x}-{layout:x}.shard"

    def write(self, check: Callable[[], object]) -> dict[str, list[str]]:
        """Return the files of each group once they all exist. `check` raises if the job has changed its tensors."""
        written = self._write(self._parts, check)
        own = {name: part for name, part in self._parts.items() if name not in written and self._differs(name, part)}
        renamed = {f"rank-{self._state.report['rank']}-{name}": part for name, part in own.items()}
        self._write(renamed, check)
        self._parts = {name: part for name, part in self._parts.items() if name not in own} | renamed
        return {group: [n for n, part in self._parts.items() if part.group == group] for group in self._state.values}

    def _write(self, parts: dict[str, Part], check: Callable[[], object]) -> list[str]:
        wanted = {name: functools.partial(self._items, part) for name, part in parts.items()}
        return sharing.write_each_once(self._folder, wanted, check)

    def _items(self, part: Part) -> Iterator[shards.ShardItem]:
        items = self._state.items(part.group, part.keys)
        return (shards.left_out(each) if part.is_frozen and "dtype" in each.facts else each for each in items)

    def _differs(self, name: str, part: Part) -> bool:
        """Return whether another rank's file has other bytes than ours, where nothing is known to keep them alike."""
        if not part.group.startswith(agreement.OWN):
            return False
        with sharing.beating(self._folder / f"{name}.check", self._items(part)) as items:
            return not shards.has_items(self._folder / name, items)

    def write_frozen(self) -> None:
        """Add the bytes of the frozen weights to the state, if it is complete, or link to an earlier state's."""
        manifest = states.manifest_in(self._folder) or {"files": {}}
        wanted = {
            shards.full_version(self._folder / name).name: functools.partial(self._state.items, part.group, part.keys)
            for name, part in self._parts.items()
            if part.is_frozen and name in manifest["files"]
        }
        for other in states.folders(self._folder.parent) if wanted else ():
            for name in wanted.keys() & files.names(other):
                with contextlib.suppress(OSError):  # A replica was first, or there are no hard links.
                    os.link(other / name, self._folder / name)
        sharing.write_each_once(self._folder, wanted)


def _split(state: RankState, group: str) -> list[Part]:
    """Divide a group into parts of about equal size. Keys that name the same tensor stay together."""
    values, frozen = state.values[group], set(map(shard_items.memory_of, state.frozen))
    tied: dict[object, list[str]] = {}
    for key, value in values.items():
        tied.setdefault(shard_items.memory_of(value) if torch.is_tensor(value) else key, []).append(key)
    # Replicas need not agree on the extras, so one rank writes them all.
    extras = {memory for memory, keys in tied.items() if keys != state.compared_keys(keys)}
    changing = [keys for memory, keys in tied.items() if memory not in frozen and memory not in extras]
    unchanged = [keys for memory, keys in tied.items() if memory in frozen and memory not in extras]
    first, *rest = _batches(changing, values) or [[]]
    first += [key for memory, keys in tied.items() if memory in extras for key in keys]
    parts = [Part(group, keys, is_frozen=False) for keys in (first, *rest)]
    return parts + [Part(group, keys, is_frozen=True) for keys in _batches(unchanged, values)]


def _batches(tied: list[list[str]], values: dict[str, Any]) -> list[list[str]]:
    sizes = [shard_items.size_of(values[keys[0]]) if torch.is_tensor(values[keys[0]]) else 0 for keys in tied]
    each = max(PART_BYTES, sum(sizes) // MOST_PARTS + 1)
    batches: dict[int, list[str]] = {}
    offset = 0
    for keys, size in zip(tied, sizes):
        batches.setdefault(offset // each, []).extend(keys)
        offset += size
    return list(batches.values())
