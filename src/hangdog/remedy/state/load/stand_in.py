"""Makes a replica's small state serve a rank whose own was lost with its node, or a rank that is new.

The place in the data and the counters are the same on all ranks. Generators that were the same stay so, and the others
get new seeds, or two ranks would draw alike from then on. What only the lost rank had changed, such as rank 0's best
score, comes from the last copy of its journal.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ..components import generators
from ..components.passes import EPOCH_COUNTS
from ..store.agreement import name_ranks
from ..tensors import packing

_SHARED = ("python", "torch", "numpy", "cuda")


def differences(lost: list[int], alike: Collection[str]) -> list[str]:
    """Return what to tell the user of these ranks, given the generators that were the same on all."""
    if not lost:
        return []
    found = [f"the variables and buffers of {name_ranks(lost)} were lost, and are a replica's or up to a minute old"]
    if not set(generators.digests()) <= set(alike):
        found.append(f"{name_ranks(lost)} goes on with other random numbers, also where they decide the order of data")
    return found


def adapted(replicas: dict[str, Any], own: dict[str, Any], rank: int, alike: Collection[str]) -> dict[str, Any]:
    """Return a replica's capture as this rank's. `own` is an older one of this rank's, and may be empty."""
    found = {**own, **replicas}
    for name, value in replicas.items():
        if name == generators.KEY:
            found[name] = generators.reseeded(value, rank, alike)
        elif isinstance(value, dict) and isinstance(value.get("order"), bytes):
            found[name] = _position(value, own.get(name) or {}, rank, alike)
        elif name == "_loop":
            found[name] = {**value, **_with_own(value, own.get(name, {}), "variables", "logs")}
    return {**found, **_with_own(replicas, own, "_variables", "_logs")}


def _with_own(replicas: dict[str, Any], own: dict[str, Any], variables: str, logs: str) -> dict[str, Any]:
    """Return the replica's variables with those that only this rank had changed, and this rank's own logs."""
    if variables not in replicas:
        return {}
    scopes = {key: {**own.get(variables, {}).get(key, {}), **trees} for key, trees in replicas[variables].items()}
    return {variables: scopes, logs: own.get(logs, {})}


def _position(position: dict[str, Any], own: dict[str, Any], rank: int, alike: Collection[str]) -> dict[str, Any]:
    def reseeded(packed: bytes | None) -> bytes | None:
        return packed and packing.pack(generators.reseeded(packing.unpack(packed), rank, alike))[0]

    shared, owners, have_workers = packing.unpack(position["order"])
    earlier = [counts for _, counts in packing.unpack(own["order"])[1]] if own else []
    is_seeded_alike = any(name not in _SHARED for name in alike)
    for number, (state, counts) in enumerate(owners):
        if state is not None and not is_seeded_alike:
            state = torch.Generator().manual_seed(hash((rank, *state.tolist())) % 2**32).get_state()
        # A sampler's other numbers may say which rank it is for.
        epochs = {key: count for key, count in counts.items() if key in EPOCH_COUNTS}
        owners[number] = state, {**(earlier[number] if number < len(earlier) else {}), **epochs}
    order = shared and generators.reseeded(shared, rank, alike), owners, have_workers
    found = {**position, "order": packing.pack(order)[0], "checksum": None, "first": reseeded(position.get("first"))}
    found["recent"] = {served: reseeded(packed) for served, packed in position.get("recent", {}).items()}
    found.pop("own", None)  # A stateful loader's own state may name its shard, so its batches are read again.
    return found
