"""Goes on from the last checkpoint that a framework wrote in this run, when that is newer than any state of ours.

Such a checkpoint has the weights and the optimizer's state, but not all of the rest: Lightning's has no generators, no
position in the data and no running metrics. So as the next step begins, each rank writes its small state beside it.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ...notices import say
from .. import tracked
from ..components import generators
from ..load.saved_state import SavedState
from ..store import journal, shards, states
from ..tracking import identity, resumes, steps, weight_checks

_unconfirmed: list[tuple[Path, dict[str, Any]]] = []
_expected_digests: list[list[int]] = []
_awaiting_small_state: list[tuple[tracked.TrackedTraining, int, int]] = []  # with the update and the step


def written(path: Any, step: int, is_complete: bool) -> None:
    """Remember that a framework has written its own checkpoint of this step.

    One that is not known to be complete goes on record after the next update, by when all ranks have written theirs.
    """
    assert tracked.current
    _awaiting_small_state[:] = [(tracked.current, tracked.current.update, step)]
    if tracked.current.identity.rank == 0:
        note = states.checkpoint_note(identity.states_folder(), tracked.current.identity.number)
        _unconfirmed[:] = [(note, {"path": os.path.abspath(path), "step": step})]
        if is_complete:
            _confirm(None)
        elif _confirm not in steps.listeners:
            steps.listeners.append(_confirm)


def _confirm(_optimizer: Any) -> None:
    if _unconfirmed:
        states.write_json(*_unconfirmed.pop())


def newer(training: int | None) -> str | None:
    """Return the path of Lightning's or the Trainer's checkpoint of this training, if it is newer than our states."""
    if training is None or not (checkpoint := _noted(training)):
        return None
    ours = max((manifest["step"] for _, manifest in states.complete(identity.states_folder(), training)), default=0)
    return checkpoint["path"] if checkpoint["step"] > ours and os.path.exists(checkpoint["path"]) else None


def _noted(training: int) -> Any:
    return next(map(states.read_json, states.checkpoint_notes(identity.states_folder(), training)), None)


def choose(training: identity.TrainingIdentity, saved: SavedState | None, step: int) -> tuple[SavedState | None, bool]:
    """Return the state to load into a training that is at `step`, and whether it goes on from an earlier attempt."""
    checkpoint = _noted(training.number)
    if (saved and saved.step >= step) or not (checkpoint and step):
        return (saved if saved and saved.step >= step else None), bool(saved)
    paths = [_small_state_path(training._replace(rank=rank), step) for rank in range(training.world)]
    is_there = {path.name for path in paths} <= set(states.names(identity.states_folder()))
    if identity.agreed(f"{training.token}/small-state", str(is_there)) == str(True):
        return _SmallState(paths[training.rank], Path(checkpoint["path"]), step), True
    say(f"resuming after step {step} from the job's own checkpoint", is_routine=True)
    resumes.begin(step)
    resumes.tell("it goes on from its own checkpoint, which may lack generators, the position in the data and metrics")
    return None, True


def begin_step() -> None:
    """Write this rank's small state beside a checkpoint that is new, or check one that was loaded against its own."""
    if not (tracking := tracked.current):
        return
    if _expected_digests and _expected_digests.pop() != _digest(tracking):
        resumes.tell("its own checkpoint lacks some of the tensors that it had, such as an average of the weights")
    owner, update, step = _awaiting_small_state.pop() if _awaiting_small_state else (None, None, 0)
    if owner is tracking and update == tracking.update and (begun := tracking.capture_of_step()):
        digest = _digest(tracking)  # This waits for the GPU, as the checkpoint has just done.
        entry, path = begun.whole_entry(), _small_state_path(tracking.identity, step)
        items = [
            shards.ShardItem(entry.key, {}, [entry.data]),
            shards.ShardItem(journal.key_of(journal.SIGNATURE), {}, [journal.as_json(tracking.signature)]),
            shards.ShardItem("facts", {"key": entry.key, "digest": digest, "caveats": tracking.caveats()}, []),
        ]
        shards.write(draft := _small_state_path(tracking.identity, 0), [*items, *entry.tensors])
        os.replace(draft, path)
        for older in path.parent.glob(_small_state_path(tracking.identity, "*").name):
            if older != path:
                older.unlink()


def _small_state_path(training: identity.TrainingIdentity, step: object) -> Path:
    return states.framework_file(identity.states_folder(), training.number, f"{training.rank}-{step}.marks")


def _digest(tracking: tracked.TrackedTraining) -> list[int]:
    """Return checksums of samples of the training's weights, and of each object's tensors that no optimizer trains."""
    for gpu in generators.devices:
        torch.cuda.current_stream(gpu).synchronize()
    groups = [tracking.weights, *(each.untrained_tensors() for each in tracking.components)]
    return [weight_checks.digest(group) for group in groups if group]


class _SmallState(SavedState):
    """Stands for a saved state whose tensors the framework has loaded from its own checkpoint."""

    has_tensors = False

    def __init__(self, path: Path, checkpoint: Path, step: int) -> None:
        self._captures, self._shards = [shards.Shard(path, shards.seal(path))], {}
        facts = self._captures[0].index["facts"]
        self.folder, self.step, self.first_step = checkpoint, step, step
        self.manifest = {"again": False, "end": facts["key"], "approximate": facts["caveats"]}
        self.own = {"start": facts["key"]}
        _expected_digests[:] = [facts["digest"]]
