"""Lets `torch.distributed.checkpoint` read a saved state in place. It runs in the user's program."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import StorageReader, metadata

from .remedy.state.store import shards, states

Offsets = tuple[int, ...]


class StateReader(StorageReader):  # type: ignore[misc]
    """Offers the tensors of a saved state to `torch.distributed.checkpoint.load`.

    Each rank's piece of a DTensor is a chunk. A plain tensor is offered only if all ranks that hold it have the same.
    """

    def __init__(self, path: Path) -> None:
        self._folder, manifest = _find(path)
        self.step: int = manifest["step"]
        self._pieces: dict[str, dict[Offsets, tuple[shards.Shard, str]]] = {}
        self._ambiguous: set[str] = set()
        for name in dict.fromkeys(name for rank in manifest["ranks"] for name in rank["shards"]):
            shard = shards.Shard(self._folder / name, manifest["files"][name])
            for key, facts in shard.index.items():
                self._add(key, shard, facts.get("tied_to", key))

    def _add(self, key: str, shard: shards.Shard, stored: str) -> None:
        facts = shard.index[stored]
        offsets = facts.get("offsets", [0] * len(facts.get("shape", ())))
        is_empty_piece = "whole" in facts and not math.prod(facts["shape"])
        if "dtype" not in facts or offsets is None or is_empty_piece or not shard.has_bytes(stored):
            return
        first, first_key = self._pieces.setdefault(key, {}).setdefault(tuple(offsets), (shard, stored))
        if first is not shard and not torch.equal(_bytes(first[first_key]), _bytes(shard[stored])):
            self._ambiguous.add(key)

    def read_metadata(self, *_: Any, **_options: Any) -> Any:
        found = {key: self._describe(key) for key in self._pieces if key not in self._ambiguous}
        return metadata.Metadata({key: each for key, each in found.items() if each})

    def _describe(self, key: str) -> Any:
        """Return a tensor's metadata, or None if its pieces leave a hole, which torch would silently leave unloaded."""
        pieces = {offsets: shard.index[stored] for offsets, (shard, stored) in self._pieces[key].items()}
        first = next(iter(pieces.values()))
        whole = torch.Size(first.get("whole", first["shape"]))
        if sum(math.prod(each["shape"]) for each in pieces.values()) != whole.numel():
            return None
        chunks = [metadata.ChunkStorageMetadata(torch.Size(at), torch.Size(f["shape"])) for at, f in pieces.items()]
        return metadata.TensorStorageMetadata(metadata.TensorProperties(getattr(torch, first["dtype"])), whole, chunks)

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            shard, stored = self._pieces[item.storage_index.fqn][tuple(item.storage_index.offset)]
            facts = shard.index[stored]
            piece = _bytes(shard[stored]).view(getattr(torch, facts["dtype"]))
            piece = piece.as_strided(facts["shape"], facts["stride"])
            for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                piece = piece.narrow(axis, start, length)
            target = planner.resolve_tensor(item).detach()
            target.copy_(piece)
            planner.commit_tensor(item, target)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            raise ValueError("give the folder to hangdog.storage_reader(), and no checkpoint_id")

    def set_up_storage_reader(self, *_: Any, **_options: Any) -> None:
        """Do nothing, since the constructor has read the indexes already."""

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return states.MANIFEST in states.names(Path(checkpoint_id))


def _find(path: Path) -> tuple[Path, states.Document]:
    """Return the folder and manifest of the checkpoint at `path`, or of the newest one if `path` is a run's folder."""
    if manifest := states.manifest_in(path):
        return path, manifest
    for newest in (*states.complete(path / "state"), *states.complete(path)):
        return newest
    raise FileNotFoundError(f"{path} holds no state of `hangdog run --resume`")


def _bytes(data: memoryview) -> Any:
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
