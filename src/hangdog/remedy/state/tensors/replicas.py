"""Works out which ranks hold the same copy of a weight, from DDP's process group or a DTensor's placement."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import torch

from ....probe import hooks
from ....probe.objects import is_a

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_sizes: dict[str, int] = {}  # of the sets of ranks that have been named


def install() -> None:
    hooks.observe(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", lambda ddp, *_: _wrappers.add(ddp))


def rank_and_world() -> tuple[int, int]:
    distributed = torch.distributed
    joined = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)


def caveats(weights: list[Any]) -> list[str]:
    """Return a caveat if DDP adds up the gradients of these weights in another order in a process's first step."""
    ids = set(map(id, weights))
    for ddp in list(_wrappers):
        rearranges = ddp.static_graph or not ddp.find_unused_parameters
        if rearranges and ddp.process_group.size() > 2 and not ids.isdisjoint(map(id, ddp.module.parameters())):
            return ["DDP adds up the first step's gradients in another order, so their last bits may differ"]
    return []


def is_sharded(tensor: Any) -> bool:
    return is_a(tensor, "torch.distributed.tensor", "DTensor")


def name_of(ranks: list[int]) -> str:
    """Return a short name for this set of ranks, such as `rank-3`, used to name the checkpoint file they share."""
    name = f"rank-{ranks[0]}" if len(ranks) == 1 else f"ranks-{min(ranks)}-{zlib.crc32(repr(sorted(ranks)).encode()):x}"
    _sizes[name] = len(ranks)
    return name


def count_of(name: str) -> int:
    """Return how many ranks are in the set that `name_of` gave this name, or 1 for any other name."""
    return _sizes.get(name, 1)


def holders(weights: list[Any]) -> dict[int, str]:
    """Return, by id, a name for the set of ranks that holds each DDP or DTensor weight's values.

    Call it while the process groups still exist.
    """
    found = {}
    for ddp in list(_wrappers):
        name = name_of(torch.distributed.get_process_group_ranks(ddp.process_group))
        found.update({id(p): name for key, p in ddp.module.named_parameters() if key not in ddp.parameters_to_ignore})
    by_layout: dict[Any, str] = {}
    for weight in filter(is_sharded, weights):
        layout = (id(weight.device_mesh), weight.placements)
        if layout not in by_layout:
            coordinates = zip(weight.placements, weight.device_mesh.get_coordinate())
            along = tuple(
                slice(None) if placement.is_replicate() else coordinate for placement, coordinate in coordinates
            )
            by_layout[layout] = name_of(weight.device_mesh.mesh[along].flatten().tolist())
        found[id(weight)] = by_layout[layout]
    return found
