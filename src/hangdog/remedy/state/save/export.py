"""Turns a saved state of discovered objects into the plain file that a script reads with `torch.load`."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch

from ....probe import wire
from ..errors import CannotSave
from ..store import exports, files, shards, states
from ..tensors import packing, shard_items
from . import writer


def answer(request: wire.Request) -> dict[str, Any]:
    """Start turning the requested checkpoint folder into one file for `torch.load`, and return how far that is."""
    draft = Path(request["folder"], states.EXPORT_DRAFT)
    return writer.in_background(str(draft), lambda: _export(draft.parent, draft))


def _export(folder: Path, path: Path) -> None:
    manifest = states.read_json(folder / states.MANIFEST)
    parts = (shards.Shard(folder / name) for name in manifest["ranks"][0]["shards"])
    shard = next(each for each in parts if exports.KEY in each.index)  # It has all the tensors that go with that key.
    view_of = functools.cache(lambda key: shard_items.view_of(shard, key))  # Tied weights must stay tied.

    def tensor_at(index: int) -> Any:
        key = f"{exports.KEY}#{index}"
        return view_of(shard.index[key].get("tied_to", key))

    # The version and the step come first, where `exports.step_of` looks for them.
    document = {"hangdog": exports.VERSION, "step": manifest["step"], **packing.unpack(shard[exports.KEY], tensor_at)}
    with files.WriterHeartbeat(path), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        torch.serialization.save({**document, "approximate": manifest["approximate"]}, file)
        file.flush()
        os.fsync(file.fileno())
    try:
        torch.serialization.load(path, mmap=True, weights_only=True)
    except Exception:
        raise CannotSave("`weights_only=True` cannot load it") from None
