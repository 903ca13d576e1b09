"""Writes this rank's part of a state when the supervisor asks, on a thread that nobody waits for."""

from __future__ import annotations

import _thread
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ....probe import page, wire
from ..errors import reason_of
from ..store.files import WriterHeartbeat
from ..tensors.device import LAZY_LOADING, loads_kernels_lazily, own_streams
from ..tracking import steps, update_barrier
from ..tracking.between_updates import BetweenUpdates, DeviceMoved, await_device
from .parts import PartWriter
from .rank_state import RankState

CATCH_UP_S, NEXT_STEP_S = 10.0, 1.0
ATTEMPTS = 3  # A GPU that seemed to be stuck may only have been slow.
POLL_S = 0.02

_start_thread = _thread.start_new_thread  # It is called on the probe's thread, so the new one has every signal blocked.

_answers: dict[str, dict[str, Any]] = {}
_frozen_to_write: dict[str, tuple[PartWriter, list[Any]]] = {}  # by folder


class Savable(Protocol):
    """The interface through which a checkpoint's writer reads a training's step count, optimizers and tensors."""

    @property
    def update(self) -> int:
        """The number of optimizer updates that this process has finished in this training."""

    @property
    def weights(self) -> list[Any]:
        """The training's weights, which tell on which devices the state to be saved is."""

    def records(self) -> dict[Any, steps.OptimizerRecord]:
        """Return the step count and weight samples kept for each optimizer that has taken a step, by optimizer."""

    def has_begun_step(self) -> bool:
        """Return whether the job has begun its next step, and so has run all that follows `optimizer.step()`."""

    def queued_work(self) -> int:
        """Return a count of the queued changes to the state that a GPU has yet to make."""

    def pause(self) -> BetweenUpdates:
        """Return a check that no optimizer steps while tensors are read. Raise CannotSave if one is mid-step."""

    def state_to_save(self, pause: BetweenUpdates) -> RankState:
        """Return the tensors and values that this rank is to save. Raise CannotSave if they are inconsistent."""


def answer(training: Savable, request: wire.Request) -> dict[str, Any]:
    """Handle the supervisor's request to save a checkpoint, and block further optimizer steps meanwhile.

    Without a folder, the answer is the update that this rank will have reached. With one, the rank writes there.
    """
    update_barrier.close()
    if not (folder := request.get("folder")):
        _frozen_to_write.clear()
        reached = training.update + (1 if _is_updating(training) else 0)
        return {"update": max(reached, training.update)}  # An update may have ended between the two readings.

    def save() -> None:
        _catch_up(training, request["update"], request["moving"])
        with own_streams(training.weights):
            for attempt in range(1, ATTEMPTS + 1):
                if request["moving"] or attempt > 1:
                    with WriterHeartbeat(Path(folder, f"rank-{request['rank']}.marks")):  # This wait limits itself.
                        _await_queued_work(training)
                try:
                    _write(training, Path(folder), request["rank"])
                    break
                except DeviceMoved:
                    if attempt == ATTEMPTS:
                        raise

    return in_background(folder, save)


def answer_for_frozen(request: wire.Request) -> dict[str, Any]:
    """Handle the supervisor's request to add the frozen weights to the state that has just been saved."""

    def save() -> None:
        if request["folder"] in _frozen_to_write:
            parts, weights = _frozen_to_write.pop(request["folder"])
            with own_streams(weights):
                parts.write_frozen()

    return in_background(f"{request['folder']}/frozen", save)


def in_background(key: str, work: Callable[[], None]) -> dict[str, Any]:
    """Run `work` on a new thread, once for each `key`, and return a dict: `working`, `refused`, or empty if done."""

    def run() -> None:
        try:
            work()
            _answers[key] = {}
        except BaseException as error:
            _answers[key] = {"refused": reason_of(error)}

    if key not in _answers:
        _answers[key] = {"working": LAZY_LOADING if loads_kernels_lazily() else ""}
        _start_thread(run, ())
    return _answers[key]


def _is_updating(training: Savable) -> bool:
    return any(record.updating for record in training.records().values())


def _catch_up(training: Savable, update: int, is_moving: bool) -> None:
    """If the job `is_moving`, wait briefly until it has made `update` optimizer updates."""

    update_barrier.may_catch_up = lambda: training.update < update
    _wait(lambda: training.update >= update and not _is_updating(training), CATCH_UP_S if is_moving else 0)
    update_barrier.may_catch_up = None


def _await_queued_work(training: Savable) -> None:
    """Wait for the GPU, and then briefly for the job to begin its next step, which it may do only after the GPU."""
    if await_device(training.records().values(), training.queued_work) and not training.has_begun_step():
        _wait(training.has_begun_step, NEXT_STEP_S)
        await_device(training.records().values(), training.queued_work)


def _wait(until: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline and page.notes.get("held") != "failure":
        time.sleep(POLL_S)


def _write(training: Savable, folder: Path, rank: int) -> None:
    pause = training.pause()
    state = training.state_to_save(pause)
    state.report["rank"] = rank

    def check() -> None:
        pause.check_unchanged()
        state.verify()

    parts = PartWriter(state, folder)
    files = parts.write(check)
    check()
    state.publish(folder, files)
    if state.frozen:
        _frozen_to_write[str(folder)] = parts, state.frozen
