"""Finds the saved state that a training goes on from, verifies its files, and reads values from them."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import torch

from ...notices import say
from ..components.kinds import Component
from ..errors import CannotResume
from ..store import journal, states
from ..store.shards import DamagedState, Shard
from ..tensors import packing, replicas, samples, shard_items, wrappers
from ..tracking.identity import TrainingIdentity, agreed, states_folder
from . import edits, stand_in


def newest(training: TrainingIdentity) -> tuple[Path, states.Document] | None:
    """Return the folder and manifest of the training's newest usable state, the same on all ranks, or None."""
    root = states_folder()
    try:
        found = states.complete(root, training.number)
    except DamagedState as error:
        raise CannotResume(f"{error}. To start afresh, use another --dir") from None
    except OSError as error:
        raise _unreadable(error, root) from None
    refusals = {folder: states.refusal_of(folder, manifest) for folder, manifest in found}
    usable = [(folder, manifest) for folder, manifest in found if not refusals[folder]]
    name = agreed(f"{training.token}/state", usable[0][0].name if usable else "none")
    chosen = next((pair for pair in found if pair[0].name == name), None)
    if not chosen and (usable or name != "none"):
        raise CannotResume(f"the ranks see different states in {root}, which all nodes must share")
    if found and not chosen:
        raise CannotResume(f"{refusals[found[0][0]]}. To start afresh, use another --dir")
    if chosen and chosen != found[0]:
        say(f"step {found[0][1]['step']} is passed over: {refusals[found[0][0]]}")
    return chosen


def _unreadable(error: OSError, folder: Path) -> CannotResume:
    why = f"{error.filename or folder} cannot be read: {error.strerror}"
    return CannotResume(f"{why}. The state is kept, and the next start tries it again")


class SavedState:
    """Reads one rank's part of a checkpoint. Creating one verifies the checksums of all that rank's files."""

    has_tensors = True
    is_resized = False  # It was saved by another number of ranks.

    def __init__(self, folder: Path, manifest: states.Document, rank: int) -> None:
        self.folder, self.manifest, self._rank = folder, manifest, rank
        self.step: int = manifest["step"]
        self.first_step: int = manifest["first_step"]
        self.own = own = manifest["ranks"][rank % len(manifest["ranks"])]
        self._captures = [self._verified(own[each]) for each in ("marks", "replica")]
        shards = list(map(self._verified, own["shards"]))
        self._proved: set[str] = set()  # the keys of frozen weights that the job has already
        self._shards = {key: shard for shard in shards for key in shard.index}
        self._fields: dict[str, list[str]] = {}
        for prefix, _, field in (key.rpartition(".") for key in self._shards if "#" not in key):
            self._fields.setdefault(prefix, []).append(field)

    def _verified(self, name: str) -> Shard:
        try:
            return Shard(self.folder / name, self.manifest["files"][name])
        except (DamagedState, FileNotFoundError) as error:
            reason = f"{error.filename} cannot be read: it is missing" if isinstance(error, OSError) else str(error)
            with contextlib.suppress(OSError):
                states.write_json(self.folder / states.REFUSED, reason)
            raise CannotResume(f"{reason}. The next start takes the state before it, if there is one") from None
        except OSError as error:
            raise _unreadable(error, self.folder) from None

    def prepare_for(self, components: list[Component]) -> None:
        """Learn into which objects the state is to be loaded."""

    def differences(self) -> list[str]:
        """Return for the user how a run that goes on from this state differs from one that was never stopped."""
        lost = [rank for rank, each in enumerate(self.manifest.get("ranks", ())) if each.get("is_lost")]
        return [*self.manifest["approximate"], *stand_in.differences(lost, self.manifest.get("alike_draws", []))]

    def mismatch(self, why: str) -> CannotResume:
        """Return the error that tells the user why this checkpoint does not fit the job."""
        return CannotResume(f"the state in {self.folder} does not fit: {why}. To start afresh, use another --dir")

    @property
    def is_snapshot(self) -> bool:
        """Whether the last attempt went on after this state was taken."""
        return states.is_snapshot(self.folder)

    @property
    def has_lived(self) -> bool:
        """Whether this rank wrote its own part, and no replica had to stand in for it."""
        return bool(self.own["marks"] == self.own["replica"])

    @property
    def signature(self) -> dict[str, str]:
        return dict(json.loads(bytes(self._captures[0][journal.key_of(journal.SIGNATURE)])))

    def has_own(self, key: str) -> bool:
        """Return whether the capture with this key is this rank's own, or has been made to stand in for that."""
        return key in self._captures[0].index or bool(self.own.get("is_lost"))

    def fits(self, signature: dict[str, str]) -> bool:
        """Return whether the state has an object with these shapes and settings."""
        return self._comparable(signature).items() <= self._comparable(self.signature).items()

    def _comparable(self, signature: dict[str, str]) -> dict[str, str]:
        return signature

    def check(self, signature: dict[str, str], but: str) -> None:
        """Raise CannotResume unless the job's objects have the shapes and settings that they were saved with."""
        saved = {key: text for key, text in self._comparable(self.signature).items() if not key.startswith(but)}
        signature = self._comparable(signature)
        if odd := [key for key in {**saved, **signature} if saved.get(key) != signature.get(key)]:
            more = f", and {len(odd) - 1} more differ" if len(odd) > 1 else ""
            then, now = saved.get(odd[0], "absent"), signature.get(odd[0], "absent")
            raise self.mismatch(f"`{odd[0]}` was {then} and is now {now}{more}")

    def captured(self, key: str) -> dict[str, Any]:
        """Return the small state, such as schedulers and generators, saved under a key like `begin-7`, by name."""
        values = self._read_capture(key)
        if self.own.get("is_lost") and key not in self._captures[0].index:
            alike_keys = [each for each in self._captures[0].index if each[:3] == key[:3] and "#" not in each]
            last = max(alike_keys, key=journal.update_of, default=None)
            own = self._read_capture(last) if last else {}
            values = stand_in.adapted(values, own, self._rank, self.manifest["alike_draws"])
        return edits.applied(values)

    def _read_capture(self, key: str) -> dict[str, Any]:
        def holder(name: str) -> Shard:
            found = next((shard for shard in self._captures if name in shard.index), None)
            if not found:
                raise self.mismatch(f"it lacks {name}")
            return found

        values: dict[str, Any] = packing.unpack(
            holder(key)[key], lambda index: _placed(holder(f"{key}#{index}"), f"{key}#{index}", [])
        )
        return values

    def has(self, key: str) -> bool:
        return key in self._shards

    def lacks(self, name: str) -> bool:
        """Return whether this object's tensors were lost with a killed rank, so that it stays as the job made it."""
        return name in self.own.get("missing", ())

    def keys_under(self, prefix: str) -> list[str]:
        return self._fields.get(prefix, [])

    def _find(self, key: str) -> tuple[Shard, str]:
        if key not in self._shards:
            raise self.mismatch(f"it lacks `{key}`")
        return self._shards[key], self._shards[key].index[key].get("tied_to", key)

    def copy_into(self, key: str, tensor: Any) -> None:
        if key in self._proved or (not self.has(key) and self.lacks(key.partition(".")[0])):
            return
        (shard, stored), target = self._find(key), samples.local(tensor)
        facts = shard.index[stored]
        if facts["shape"] != list(target.shape):
            raise self.mismatch(f"this rank's `{key}` was {facts['shape']} and is now {list(target.shape)}")
        if wrappers.is_wrapper(target) == ("dtype" in facts):
            raise self.mismatch(f"`{key}` is quantised in only one of the state and the job")
        for name in facts.get("inner", ()):
            if (inner := wrappers.inner(target, name)) is not None:
                self.copy_into(f"{stored}#{name}", inner)
            elif wrappers.is_wrapper(target):  # It is one that the wrapper makes as it trains, such as a cached scale.
                setattr(target, name, self.value(f"{stored}#{name}", [target]))
            else:
                raise self.mismatch(f"`{key}` is quantised in another way")
        if "dtype" not in facts:
            return
        if facts["stride"] == list(target.stride()) and shard.stands_for(stored, shard_items.chunks_of(target)):
            self._proved.add(key)
            return
        if not shard.has_bytes(stored):
            raise self.mismatch(f"the frozen `{key}` has other values now, and there was no time to save the old ones")
        source = shard_items.view_of(shard, stored)
        if wrappers.has_hidden_scales(target) and not torch.equal(source, target.data.cpu()):
            raise self.mismatch(f"the 8-bit `{key}` has other values now, and its scales could not be saved")
        target.data.copy_(source)

    def value(self, key: str, weights: list[Any]) -> Any:
        """Return the saved value, with its tensors on the device of these weights and sharded like one of them."""
        shard, key = self._find(key)
        if "shape" in shard.index[key]:
            return self._tensor(key, weights)
        return packing.unpack(shard[key], lambda index: self._tensor(f"{key}#{index}", weights))

    def _tensor(self, key: str, weights: list[Any]) -> Any:
        return _placed(*self._find(key), weights)


def _placed(shard: Shard, key: str, weights: list[Any]) -> Any:
    facts = shard.index[key]
    device = "cpu" if facts["on_host"] else next((each.device for each in weights if not each.is_cpu), "cuda")
    if "dtype" in facts:
        piece = shard_items.view_of(shard, key).to(device, copy=True)
    else:
        inner = {name: _placed(shard, f"{key}#{name}", weights) for name in facts["inner"]}
        piece = wrappers.rebuild(shard[key], inner, facts["shape"], facts["stride"])
    if "layout" not in facts:
        return piece
    sharded = filter(replicas.is_sharded, weights)
    like = next((each for each in sharded if shard_items.layout_of(each) == facts["layout"]), None)
    if like is None:
        raise CannotResume(f"`{key}` was {facts['layout']}, and no weight is distributed like that")
    return torch.distributed.tensor.DTensor.from_local(
        piece, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    ).to(piece.device)  # `from_local` moves it to the mesh's device, also where it was offloaded.
