"""Loads a state into a job that has another number of ranks: replicas as they are, and DTensors piece by piece."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import torch

from ..components import epoch_order
from ..components.data_position import DataPosition
from ..components.kinds import Component
from ..components.passes import base_of
from ..store import records, states
from ..store.shards import Shard
from ..tensors import replicas, samples, shard_items
from ..tracking import resumes
from ..tracking.identity import TrainingIdentity
from . import stand_in
from .saved_state import SavedState

_DEPENDS_ON_SIZE = re.compile(r"^\d+ batches | over \[.*\]$")
_MAY_FOLLOW_SIZE = ("the batch size", "`")  # The latter begins the settings of optimizers and schedulers.


class ResizedState(SavedState):
    """Gives a rank the part of an earlier rank, and puts its piece of each DTensor together from those of all."""

    is_resized = True

    def __init__(
        self, folder: Path, manifest: states.Document, training: TrainingIdentity, components: list[Component]
    ) -> None:
        self.folder, self._then, self._now = folder, len(manifest["ranks"]), training.world
        if not (((run := records.this_run()) and run.is_elastic) or resumes.allows_inexact()):
            sizes = f"it is for {self._then} ranks, and the job has {self._now}"
            raise self.mismatch(f"{sizes}. To load it at this size, add --allow-inexact")
        super().__init__(folder, manifest, training.rank)
        self._opened = functools.cache(self._verified)
        names = sorted({name for each in manifest["ranks"] for name in each["shards"]})
        self._indexes = {name: Shard(folder / name).index for name in names}
        self._check_replicas()
        self._loaders: dict[str, Any] = {}
        self._unshared: set[str] = set()  # the loaders whose samples cannot be shared out anew
        self.prepare_for(components)
        resumes.excuse(_MAY_FOLLOW_SIZE)

    def _check_replicas(self) -> None:
        """Raise CannotResume if a neighbour had other tensors, which are no pieces of DTensors, as under ZeRO."""
        theirs = self.manifest["ranks"][(self._rank + 1) % self._then]["shards"]
        held = {key: name for name in theirs for key in self._indexes[name]}
        for name in (each for each in self.own["shards"] if "own" in each and each not in theirs):
            for key, facts in self._indexes[name].items():
                is_whole = "dtype" in facts and "whole" not in facts and not key.startswith("_")
                if is_whole and (key not in held or self._opened(held[key])[key] != self._shards[key][key]):
                    raise self.mismatch(f"each of its {self._then} ranks has its own `{key}`")

    def prepare_for(self, components: list[Component]) -> None:
        self._loaders = {each.name: each.loader for each in components if isinstance(each, DataPosition)}

    def differences(self) -> list[str]:
        self.captured(self.own["start"])
        sizes = f"the job has {self._now} ranks and had {self._then}"
        return [
            f"{sizes}, so a step takes {self._now}/{self._then} of the samples unless the job makes up for it",
            *(
                f"`{name}` cannot share out its epoch anew, so samples may repeat or be left out"
                for name in self._unshared
            ),
            *super().differences(),
        ]

    def _comparable(self, signature: dict[str, str]) -> dict[str, str]:
        return {key: _DEPENDS_ON_SIZE.sub("", text) for key, text in signature.items()}

    # Small state.

    def captured(self, key: str) -> dict[str, Any]:
        values = super().captured(key)
        if self._rank >= self._then:
            values = stand_in.adapted(values, {}, self._rank, self.manifest.get("alike_draws", []))
        start = values if key == self.own["start"] else super().captured(self.own["start"])
        for name in self._loaders.keys() & start.keys():
            if position := self._moved(name, start[name]):
                _count_on(values, name, position["served"] - start[name]["served"])
                values.update({name: position} if name in values else {})
        if isinstance(values.get("trainer"), dict):
            values["trainer"]["is_resized"] = True
        return values

    def _moved(self, name: str, position: dict[str, Any]) -> dict[str, Any] | None:
        """Return the position in the loader of this size at which the same samples are left, if a pass is under way."""
        loader, served = self._loaders[name], position.get("served")
        if served is None:
            return None
        moved = {**position, "checksum": None, "recent": {}, "stride": epoch_order.stride_of(base_of(loader))}
        moved.pop("own", None)
        if not (position.get("stride") and moved["stride"]):
            self._unshared.add(name)
            before = re.match(r"(\d+) batches", self.signature.get(name, ""))
            return {**moved, "served": served * len(loader) // int(before[1]) if before else served}
        together = int(self.signature.get("gradient_accumulation_steps", 1))
        repeated = self._batches_repeated(name, served, together)
        taken, at = position.get("shift", (0, 0))
        taken += (served + repeated - at) * position["stride"]
        at = epoch_order.batches_before(base_of(loader), taken) // together * together
        if at < repeated:
            self._unshared.add(name)
        return {**moved, "served": max(0, at - repeated), "shift": (taken, at)}

    def _batches_repeated(self, name: str, served: int, together: int) -> int:
        """Return how many batches the step takes that runs again. The state has learnt from them already."""
        if not self.manifest["again"]:
            return 0
        counts = super().captured(self.manifest["end"]).get("_loop", {}).get("served", {})
        return max(0, int(counts[name]) - served) if name in counts else together

    # Tensors.

    def copy_into(self, key: str, tensor: Any) -> None:
        if self.has(key) and replicas.is_sharded(tensor):
            self._fill(self._find(key)[1], tensor)
        else:
            super().copy_into(key, tensor)

    def _tensor(self, key: str, weights: list[Any]) -> Any:
        shard, key = self._find(key)
        if "whole" not in (facts := shard.index[key]):
            return super()._tensor(key, weights)
        layout = _DEPENDS_ON_SIZE.sub("", facts["layout"])
        sharded = filter(replicas.is_sharded, weights)
        like = next((each for each in sharded if shard_items.layout_of(each).startswith(f"{layout} over")), None)
        if like is None or "dtype" not in facts:
            raise self.mismatch(f"`{key}` was {facts['layout']}, and no weight is distributed like that")
        self._fill(key, made := torch.empty_like(like, dtype=getattr(torch, facts["dtype"])))
        return made

    def _fill(self, key: str, tensor: Any) -> None:
        """Copy into this rank's piece of a DTensor what each saved piece has in common with it."""
        target, offsets, copied = samples.local(tensor), shard_items.offsets_of(tensor), {}
        for name, index in self._indexes.items():
            facts = index.get(key, {})
            if offsets is None or not facts.get("offsets") or "dtype" not in facts or tuple(facts["offsets"]) in copied:
                continue
            there, here = _overlap(facts["offsets"], facts["shape"], offsets, target.shape)
            if (part := target.data[here]).numel():
                if not self._opened(name).has_bytes(key):
                    raise self.mismatch(f"there was no time to save the frozen `{key}`")
                part.copy_(shard_items.view_of(self._opened(name), key)[there])
                copied[tuple(facts["offsets"])] = part.numel()
        if sum(copied.values()) != target.numel():
            raise self.mismatch(f"the pieces of `{key}` cannot be put together for {self._now} ranks")


def _overlap(offsets: Any, shape: Any, other_offsets: Any, other_shape: Any) -> tuple[tuple[slice, ...], ...]:
    """Return the slices of each of two blocks of one tensor that hold the same elements."""
    ranges = []
    for one, size, other, other_size in zip(offsets, shape, other_offsets, other_shape):
        first = max(one, other)
        ranges.append((first, max(first, min(one + size, other + other_size))))
    return tuple(
        tuple(slice(first - start, end - start) for (first, end), start in zip(ranges, starts))
        for starts in (offsets, other_offsets)
    )


def _count_on(values: dict[str, Any], loader: str, batches: int) -> None:
    """Add so many batches to the counters of the loop that goes over this loader."""
    if loop := values.get("_loop"):
        loop["places"] = [_enumerated(each, loader, batches) for each in loop["places"]]
        if loader in loop.get("served", ()):
            loop["served"][loader] += batches
    if isinstance(trainer := values.get("trainer"), dict) and "place" in trainer:
        trainer["place"] = trainer["place"][0], max(0, trainer["place"][1] + batches)


def _enumerated(place: Any, loader: str, batches: int) -> Any:
    if not (type(place) is tuple and place[0] == "wrapper" and _goes_over(place, loader)):
        return place
    count = place[1] + batches if type(place[1]) is int else place[1]
    return "wrapper", count, [_enumerated(each, loader, batches) for each in place[2]]


def _goes_over(place: Any, loader: str) -> bool:
    if type(place) is tuple and place[0] == "wrapper":
        return any(_goes_over(each, loader) for each in place[2])
    return bool(place == ("pass", loader, None))
