"""Keeps two generations of this rank's state in shared memory, where they outlive it.

Each is written over the files of the one before last, whose pages are there already. Its report is removed first and
written last, so a kill in between leaves the other generation. One that is to outlive the node is also linked into an
*outbox*, which the supervisor copies to the run's folder and then removes.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import time
from pathlib import Path

from ....probe import hooks, lifecycle
from ...notices import say
from ..errors import NotFinite, reason_of
from ..store import shards, states
from ..tracking import identity
from . import snapshot_plan, snapshot_room
from .rank_state import RankState
from .snapshot_plan import Costs, Plan

GENERATIONS = 2
UNASKED_ROOM = 4  # Snapshots that nobody has asked for begin only if they fit so many times.
SMALL_BYTES = 16 << 20


class Snapshots:
    """Writes this rank's state to shared memory, as often as `--snapshot-every` asks or else as their cost allows."""

    def __init__(self, training: identity.TrainingIdentity) -> None:
        asked = os.environ.get(states.EVERY_VARIABLE, "")
        self.asked = int(asked) if asked.strip().isdecimal() else None
        self.obstacle = "--snapshot-every is 0" if self.asked == 0 else ""
        self._training, self._plan = training, Plan(self.asked or 0)
        self._taken, self._pauses = 0, list[float]()
        self._size, self._is_small, self._is_wanted = 0, False, False
        self._planned = 0, 0.0  # the steps that had been taken at the last plan, and its time
        self._folder, self._outbox = Path(lifecycle._file(states.SNAPSHOTS)), Path(lifecycle._file(states.OUTBOX))
        for folder in (self._folder, self._outbox):  # An earlier training of this process may have left some.
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def spans_nodes(self) -> bool:
        return snapshot_room.ranks_on_node(self._folder.parent) < self._training.world

    def prepare(self, size: int, *, is_replicated: bool, is_on_gpu: bool) -> None:
        """Learn after the first step what the state is like. Replicas on other nodes make snapshots needless."""
        self._size, self._is_small = size, size < SMALL_BYTES and not is_on_gpu
        self._is_wanted = bool(self.asked) or not (is_replicated and self.spans_nodes)
        if self._is_wanted and not self.obstacle:
            try:
                self._check_room(1 if self.asked else UNASKED_ROOM)
            except OSError as error:
                self._give_up(error)

    def _check_room(self, times: int) -> None:
        # The outbox can hold a third generation. The user may know that copies keep up.
        snapshot_room.check_room(self._folder.parent, self._size * (GENERATIONS + (0 if self.asked else 1)) * times)

    def _costs(self) -> Costs:
        of_node = self._size * snapshot_room.ranks_on_node(self._folder.parent)
        timed = hooks.attempt(states.read_json, self._folder.with_name(states.COPY_TIME))
        pause_s = min(self._pauses, default=of_node / snapshot_plan.MEMORY_BYTES_PER_S)
        return Costs(pause_s, timed or of_node / snapshot_plan.DISK_BYTES_PER_S)

    def describe(self) -> str:
        """Return for the user how much work a killed rank and a lost node would cost, if there are snapshots."""
        if self.obstacle or not self._is_wanted:
            return ""
        costs = self._costs()
        lost_s = costs.copy_every_s(bool(self.asked) and self.spans_nodes) + costs.copy_s
        if self.asked:
            return f"a killed rank costs at most {self.asked} steps, and a lost node about {_time(lost_s)} more"
        lost_s = max(lost_s, costs.snapshot_every_s + costs.copy_s)
        return f"snapshots limit the work that a lost node costs to about {_time(lost_s)}"

    def is_due(self, step: int, steps_taken: int) -> bool:
        """Return whether to take a snapshot as this step ends. All ranks plan anew after 1, 2, 4... steps."""
        if not steps_taken & (steps_taken - 1) and steps_taken > self._planned[0] and self.asked != 0:
            own = json.dumps(self._proposal(steps_taken))
            topic = f"{self._training.token}/snapshots/{steps_taken}"
            self._plan = Plan(*json.loads(hooks.attempt(identity.agreed, topic, own) or own))
        return not self.obstacle and bool(self._plan.every) and step % self._plan.every == 0

    def _proposal(self, steps_taken: int) -> Plan:
        (before, then), now = self._planned, time.monotonic()
        self._planned = steps_taken, now
        if not self._is_wanted:
            return Plan()
        if not before:  # No step has been timed.
            return Plan(self.asked or (1 if self._is_small else 0))
        return snapshot_plan.choose(
            self.asked,
            max(now - then, 1e-6) / (steps_taken - before),
            self._costs(),
            most=steps_taken if self._is_small else math.inf,  # So a short job loses at most half of its work.
            is_urgent=bool(self.asked) and self.spans_nodes,
        )

    def take(self, state: RankState) -> None:
        """Write this rank's state to shared memory. If that fails, tell the user and do not try again."""
        began, folder = time.monotonic(), self._folder / str(self._taken % GENERATIONS)
        try:
            self._size = state.size
            if not self.asked:  # The job may have come to need the memory.
                self._check_room(1)
            self._write(state, folder)
            if self._plan.copied_every and state.report["step"] % self._plan.copied_every == 0:
                self._post(folder, states.report_name(state.report["rank"]))
        except NotFinite as reason:  # The other generation stays, and is the last that was finite.
            say(f"the last snapshot is kept, and no new one is taken: {reason}")
        except Exception as error:
            if hooks._from_signal_handler(error):
                raise
            self._give_up(error)
        self._pauses = [*self._pauses[-2:], time.monotonic() - began]

    def _give_up(self, error: Exception) -> None:
        self.obstacle = getattr(error, "strerror", None) or reason_of(error)
        shutil.rmtree(self._folder, ignore_errors=True)
        if self.asked or self._taken:
            say(f"{'--snapshot-every' if self.asked else '--resume'} takes no snapshots: {self.obstacle}")

    def _write(self, state: RankState, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / states.report_name(state.report["rank"])).unlink(missing_ok=True)
        for path in [each for each in folder.iterdir() if each.stat().st_nlink > 1]:  # They are still being copied.
            path.unlink()
        older = sorted(folder.glob("*.shard"))
        for group, name in sorted(state.files.items(), key=lambda pair: pair[1]):
            if older:
                older.pop(0).rename(folder / name)
            shards.write(folder / name, state.items(group), durable=False)
        state.publish(folder, {group: [name] for group, name in state.files.items()}, durable=False)
        self._taken += 1

    def _post(self, folder: Path, report: str) -> None:
        """Link a generation into the outbox, its report last, unless an earlier one is still there."""
        if not self._outbox.exists():
            self._outbox.mkdir(0o700)
            for name in sorted(os.listdir(folder), key=lambda name: name == report):
                os.link(folder / name, self._outbox / name)


def _time(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
