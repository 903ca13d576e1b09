"""Finds the state that this training goes on from, checks it, and puts it into the job's objects."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ....probe import lifecycle
from ... import say
from .. import CannotResume
from ..components import generators
from ..components.kinds import Part
from ..save.captures import GENERATORS
from ..store import journal, states
from ..store.shards import Damaged, Shard
from ..tensors import packing, replicas, samples, shard_items


class Training(NamedTuple):
    root: Path
    number: int  # among those that the job runs one after another
    session: str  # the same on all ranks, and in no other attempt
    rank: int
    world: int


def next_training() -> Training:
    rank, world = replicas.rank_and_world()
    if world == 1 and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise NotImplementedError("it must be called after `init_process_group`")
    root = Path(os.environ[states.VARIABLE])
    number = _count_training(rank, root)
    if states.CROWDED in states.names(root):
        raise NotImplementedError("several trainings run side by side here; give each a `hangdog run` of its own")
    return Training(root, number, _agreed(f"{number}/session", os.urandom(6).hex()), rank, world)


def _claim(rank: object, number: int) -> Path:
    return Path(lifecycle._folder, f"training-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}-{rank}-{number}")


def trainings_begun() -> int:
    """By this rank in this attempt, in any process. Its group may not have been made yet."""
    rank = replicas.rank_and_world()[0] or os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0
    return next(number for number in itertools.count() if not _claim(rank, number).is_symlink())


def _count_training(rank: int, root: Path) -> int:
    for number in itertools.count():
        try:
            _claim(rank, number).symlink_to(f"/proc/{os.getpid()}")
            break
        except FileExistsError:
            if (other := _claim(rank, number)).exists() and other.resolve().name != str(os.getpid()):
                root.mkdir(0o700, exist_ok=True)
                (root / states.CROWDED).touch()
    return number


def _agreed(topic: str, proposal: str) -> str:
    """That of the first rank to propose one. It waits for no other rank."""
    if replicas.rank_and_world()[1] == 1:
        return proposal
    key = f"hangdog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{topic}"  # torchrun's store outlives restarts
    return str(torch.distributed.distributed_c10d._get_default_store().compare_set(key, "", proposal).decode())


def newest(training: Training) -> Saved | None:
    try:
        found = states.complete(training.root, training.number)
    except Damaged as error:
        raise CannotResume(f"{error}. To start afresh, use another --dir") from None
    refusals = {folder: states.read_json(folder / states.REFUSED) for folder, _ in found}
    sound = [(folder, manifest) for folder, manifest in found if not refusals[folder]]
    name = _agreed(f"{training.number}/state", sound[0][0].name if sound else "none")
    chosen = next((pair for pair in found if pair[0].name == name), None)
    if not chosen and (sound or name != "none"):
        raise CannotResume(f"the ranks see different states in {training.root}, which all nodes must share")
    if found and not chosen:
        raise CannotResume(f"{refusals[found[0][0]]}. To start afresh, use another --dir")
    if chosen and chosen != found[0]:
        say(f"step {found[0][1]['step']} is passed over: {refusals[found[0][0]]}")
    return chosen and Saved(*chosen, training)


class Saved:
    """This rank's share of a state. Making one checks every byte of it."""

    def __init__(self, folder: Path, manifest: states.Document, training: Training) -> None:
        self.folder, self.manifest = folder, manifest
        self.step: int = manifest["step"]
        self.first_step: int = manifest["first_step"]
        if len(manifest["ranks"]) != training.world:
            raise self.misfit(f"it is for {len(manifest['ranks'])} ranks, and the job has {training.world}")
        self.own = own = manifest["ranks"][training.rank]
        try:
            self._marks = [Shard(folder / own[each], manifest["files"][own[each]]) for each in ("marks", "replica")]
            shards = [Shard(folder / name, manifest["files"][name]) for name in own["shards"]]
        except Damaged as error:
            with contextlib.suppress(OSError):
                states.write_json(folder / states.REFUSED, str(error))
            raise CannotResume(f"{error}. The next start takes the state before it, if there is one") from None
        self._shards = {key: shard for shard in shards for key in shard.index}
        self._fields: dict[str, list[str]] = {}
        for prefix, _, field in (key.rpartition(".") for key in self._shards if "#" not in key):
            self._fields.setdefault(prefix, []).append(field)

    def misfit(self, why: str) -> CannotResume:
        return CannotResume(f"the state in {self.folder} does not fit: {why}. To start afresh, use another --dir")

    def check(self, outline: dict[str, str]) -> None:
        saved = json.loads(bytes(self._marks[0][journal.key_of(journal.OUTLINE)]))
        if odd := [key for key in {**saved, **outline} if saved.get(key) != outline.get(key)]:
            more = f", and {len(odd) - 1} more differ" if len(odd) > 1 else ""
            then, now = saved.get(odd[0], "absent"), outline.get(odd[0], "absent")
            raise self.misfit(f"`{odd[0]}` was {then} and is now {now}{more}")

    def mark(self, key: str) -> dict[str, Any]:
        """This rank's own, with a replica's in place of what it did not live to write."""

        def holder(name: str) -> Shard:
            found = next((shard for shard in self._marks if name in shard.index), None)
            if not found:
                raise self.misfit(f"it lacks {name}")
            return found

        values: dict[str, Any] = packing.unpack(
            holder(key)[key], lambda place: _placed(holder(f"{key}#{place}"), f"{key}#{place}", [])
        )
        return values

    def has(self, key: str) -> bool:
        return key in self._shards

    def keys_under(self, prefix: str) -> list[str]:
        return self._fields.get(prefix, [])

    def _find(self, key: str) -> tuple[Shard, str]:
        if key not in self._shards:
            raise self.misfit(f"it lacks `{key}`")
        return self._shards[key], self._shards[key].index[key].get("tied_to", key)

    def copy_into(self, key: str, tensor: Any) -> None:
        source, target = shard_items.view_of(*self._find(key)), samples.local(tensor)
        if source.shape != target.shape:
            raise self.misfit(f"this rank's `{key}` was {list(source.shape)} and is now {list(target.shape)}")
        target.data.copy_(source)

    def value(self, key: str, weights: list[Any]) -> Any:
        """With its tensors on the device of these weights, and distributed as one of them is."""
        shard, key = self._find(key)
        if "dtype" in shard.index[key]:
            return _placed(shard, key, weights)
        return packing.unpack(shard[key], lambda place: _placed(*self._find(f"{key}#{place}"), weights))


def _placed(shard: Shard, key: str, weights: list[Any]) -> Any:
    facts = shard.index[key]
    device = "cpu" if facts["on_host"] else next((each.device for each in weights if not each.is_cpu), "cuda")
    piece = shard_items.view_of(shard, key).to(device, copy=True)
    if "layout" not in facts:
        return piece
    sharded = filter(replicas.is_sharded, weights)
    like = next((each for each in sharded if shard_items.layout_of(each) == facts["layout"]), None)
    if like is None:
        raise CannotResume(f"`{key}` was {facts['layout']}, and no weight is distributed like that")
    return torch.distributed.tensor.DTensor.from_local(
        piece, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )


class Resumption:
    """Loads a state when it is made, and again wherever the job would otherwise run off its course."""

    def __init__(self, saved: Saved, parts: list[Part], outline: dict[str, str]) -> None:
        saved.check(outline)
        self._saved, self._parts = saved, parts
        self.awaits_update: bool = saved.manifest["again"]
        self.is_loading = False
        self._load(parts)
        self._go_to(saved.own["start"])
        again = f", by going through step {saved.step} again with its saved result" if self.awaits_update else ""
        say(f"resuming after step {saved.step} from {saved.folder}{again}")

    def _load(self, parts: list[Part]) -> None:
        self.is_loading = True
        with torch.no_grad():
            for part in parts:
                part.load(self._saved)
        self.is_loading = False

    def _go_to(self, key: str) -> None:
        values = self._saved.mark(key)
        for part in self._parts:
            if values.get(part.name) is not None:
                part.go_to(values[part.name])
        if GENERATORS in values:
            generators.restore(values[GENERATORS])

    def arrive(self) -> None:
        generators.restore(self._saved.mark(self._saved.own["start"])[GENERATORS])

    def rewind(self) -> None:
        """Undo whatever a framework's start has changed in the objects since they were loaded."""
        self._go_to(self._saved.own["start"])

    def replace_update(self, finished: str) -> None:
        """Put the saved result in place of the update that is ending. `finished` names an optimizer that is done."""
        with _or_exit():
            self._load([part for part in self._parts if part.changes_in_update])
            if finished == self._saved.own["last"]:
                self._go_to(self._saved.manifest["end"])
                self.awaits_update = False

    def finish(self) -> None:
        """The step that was gone through again has changed an EMA a second time, so load that once more."""
        if self._saved.manifest["again"] and self._saved.own["moved"]:
            with _or_exit(), torch.no_grad():
                for part in self._parts:
                    part.load_followers(self._saved)


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    """Our hooks keep exceptions from the job, but this one must not train on."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"hangdog: the saved state could not be loaded: {error}") from error
