"""Tracks a training that has called `hangdog.resume()`."""

from __future__ import annotations

import _thread
import itertools
import multiprocessing.util
import weakref
from collections.abc import Callable
from typing import Any

from ....probe import hooks, page
from .. import tracked
from ..components import found, generators, iterators
from ..components.data_position import DataPosition, TrackedIterator
from ..components.kinds import Component, StateEntry
from ..load.saved_state import SavedState
from ..save import captures
from ..store.journal import BEGIN, key_of
from ..tracking import frames, resumes, steps, training_end
from ..tracking.identity import TrainingIdentity
from . import job_logs, loop_heads, tensorboard
from .marks import FETCH, Marks
from .variables import JobVariables, Stack, ids_of, objects_within
from .way_back import AT_SAVE, LOOP, WayBack, batches_served


class HandWrittenLoop(tracked.TrackedTraining):
    """Follows a hand-written loop: the objects that it has handed over, those that are found, and its variables."""

    def __init__(
        self, identity: TrainingIdentity, given: list[Component], objects: dict[str, Any], things: dict[str, Any]
    ) -> None:
        """`objects` are those that were handed over, by name, and `things` all that the job's variables hold."""
        super().__init__(identity, given + found.components_beside(given, list(objects.values()), things))
        generators.own = {name: each for name, each in things.items() if generators.is_generator(type(each))}
        self._objects = {**objects, **{each.name: each.thing for each in self.components if each.thing is not None}}
        self._loaders = [each for each in self.components if isinstance(each, DataPosition)]
        self._given_loader = min(
            filter(given.__contains__, self._loaders), key=lambda c: c.name != "loader", default=None
        )
        self._stack: Stack = []  # the job's frames, while one of its hooks runs
        self._examined: set[object] = set()  # stacks at which it has updated
        self._thread = _thread.get_ident()  # that trains
        self._way: WayBack | None = None
        self._afterwards: list[Callable[[], object]] = []  # once a repeated step is over
        self._gradients: dict[int, Any] = {}
        self._has_own_backward = False  # Each optimizer's gradients are computed after the update before it.

    def start(self, saved: SavedState | None, own_step: int | None = None) -> int:
        """Load `saved` and begin tracking. Return the steps finished, as the job itself had counted them."""
        step = super().start(saved, own_step)
        self._variables = JobVariables(
            ids_of(list(self._objects.values()), self.weights), objects_within(self._objects)
        )
        self._marks = Marks(self._variables, self._given_loader, self.begin)
        for each in self._loaders:
            each.loop = self
        if self.resumption:
            self._way = WayBack(self.resumption, self._variables, self._marks, self._loaders)
            self._way.set_out(self.weights, self.begin)
            multiprocessing.util.Finalize(None, hooks.quietly, (_at_exit,), exitpriority=0)
        self._variables.replace(frames.of_job(), self._taken_over)
        counted = self._way.result() if self._way else None
        return counted if type(counted) is int else step

    def _taken_over(self, value: Any) -> Any:
        """Return a tracked iterator for one that the job has made of a loader before `resume`, or None."""
        unused = iterators.unused_pass_in(value)
        for each in self._loaders if unused is not None else ():
            if getattr(each.loader, "batch_sampler", None) is unused._index_sampler:
                return each.take_over(unused) if unused is value else itertools.cycle(each.take_over(unused))
        return None

    def stop_tracking(self) -> None:
        self.note_end()
        if self._way:
            self._way.give_up()
        loop_heads.stop()
        super().stop_tracking()

    def note_end(self) -> None:
        """Tell if the job takes its training for finished, although it has not come back to the saved step."""
        if self._way and not self._way.is_over and self.is_own_process and page.notes.get("ending") in (None, "clean"):
            resumes.tell("the job has left its loop without coming back to the saved step")

    def job_has_loaded(self, optimizer: Any) -> None:
        super().job_has_loaded(optimizer)
        if self._way and not self._way.is_over and not self.resumption:
            resumes.tell("the job has loaded a checkpoint of its own after the call of `resume`, and goes on from that")
            self._way.give_up()

    # What a loader asks: see `data_position.HandWritten`.

    def lead_of(self, position: DataPosition, leads: dict[str, int]) -> int | None:
        return self._way.lead_of(position, leads) if self._way else 0

    def caught_up(self, position: DataPosition) -> None:
        if self._way and self._way.is_at_fetch(position):
            self._way.arrive()

    def prepare_fetch(self, position: DataPosition, opened: TrackedIterator) -> Callable[[], None] | None:
        if _thread.get_ident() != self._thread:
            position.is_read_by_thread = True
            return None
        if self.resumption:
            self.resumption.undo_doubling()
        self.note_rates()
        is_taken = key_of(BEGIN, self.update) in self._captures.kept
        if is_taken or not position.may_have_batch(opened) or (self._way and not self._way.has_arrived):
            return None
        try:
            self._stack = frames.of_job()
            if not self._marks.is_fetch_of(position, self._stack):
                return None
            if opened.is_secondary and self._marks.kind == FETCH:
                position.adopt(opened)
            return self.prepare_begin()
        finally:
            self._stack = []

    # As an update ends.

    def updated(self, optimizer: Any) -> None:
        if self._way and self._way.may_train:
            return  # It is undone at the mark.
        try:
            self._stack = frames.of_job()
            if (key := frames.key_of(self._stack)) not in self._examined:
                self._examined.add(key)
                hooks.quietly(training_end.examine_loops, self.identity.number)
            if id(optimizer) in self.optimizers and not steps.records[optimizer].captured:
                self._note_update(optimizer)
            super().updated(optimizer)
        finally:
            self._stack = []

    def _note_update(self, optimizer: Any) -> None:
        self._thread = _thread.get_ident()
        if self._way:
            self._way.check_arrival()
        self._finish_resuming()
        self._attempt(self._marks.choose, self._stack)
        self.has_loader = self._facts["has_loader"] = bool(self._marks.kind)
        self._attempt(self._watch_gradients, optimizer)

    def replace_update(self, finished: str) -> None:
        super().replace_update(finished)
        if self._way and not self._way.is_over and self.resumption and not self.resumption.awaits_update:
            self._afterwards = self._way.finish_repeating()

    def _finish_resuming(self) -> None:
        super()._finish_resuming()
        while self._afterwards:
            self._afterwards.pop()()
        if self._way and self._way.is_over:
            self._way = None  # It holds the state's files.

    def _watch_gradients(self, optimizer: Any) -> None:
        """Find out whether the state between two optimizers' updates is whole, as it is in a GAN."""
        now = {key: _stamp_of_gradients(each.optimizer) for key, each in self.optimizers.items()}
        if len(now) > 1 and self._gradients and steps.records[optimizer] is not steps.first_optimizer():
            (before, version), (after, later) = self._gradients[id(optimizer)], now[id(optimizer)]
            self._has_own_backward = after() is not None and (before() is not after() or version != later)
        self._gradients = now

    def _has_new_gradients(self) -> bool:
        """Return whether a backward pass has run since the last update. Clearing a gradient is only one change."""
        for key, (before, version) in self._gradients.items():
            after, later = _stamp_of_gradients(self.optimizers[key].optimizer)
            if after() is not None and (before() is not after() or later > version + 1):
                return True
        return False

    def rounds_to_finish(self) -> list[steps.OptimizerRecord]:
        return [] if self._has_own_backward and self._marks.kind else super().rounds_to_finish()

    # Captures.

    def captured_at_update(self) -> list[Component]:
        """Return all that a repeated step may leave otherwise than it was, since it has later weights."""
        return [c for c in self.components if c.changes_in_update or not (c.is_set_by_updates or c.at_begin_only)]

    def contents(self, kind: int, components: list[Component]) -> dict[str, Any]:
        stack, marks, variables = self._stack or frames.of_job(), self._marks, self._variables
        loops = variables.loops(stack)
        places = variables.places(loops) if kind == BEGIN else []
        if kind == BEGIN:
            variables.review_if_due(stack, places, is_forced=not self.update & (self.update - 1))
        own = {
            "mark": (marks.kind, marks.loop, marks.feeder and marks.feeder.name),
            "loops": [each.key for each in loops],
            "places": places,
            "has_gradients": kind == BEGIN and self._has_new_gradients(),
            "served": batches_served(self._loaders),
            "variables": variables.capture(stack),
            "logs": job_logs.sizes(),
            tensorboard.KEY: tensorboard.written,
        }
        return {**captures.contents(components, with_generators=kind == BEGIN or marks.kind != FETCH), LOOP: own}

    def entries_at_save(self) -> list[StateEntry]:
        hooks.quietly(job_logs.flush, list(tensorboard.writers))
        held = self._variables.at_save()
        if tensorboard.reached():
            held[tensorboard.KEY] = tensorboard.reached()
        return [StateEntry(AT_SAVE, held, is_extra=True)] if held else []


def _at_exit() -> None:
    if isinstance(tracked.current, HandWrittenLoop):
        tracked.current.note_end()


def _stamp_of_gradients(optimizer: Any) -> tuple[Callable[[], Any], int]:
    """Return a weak reference to one of the optimizer's gradients, and its version."""
    gradients = (each.grad for each in steps.records[optimizer].sampled if each.grad is not None)
    return next(((weakref.ref(each), each._version) for each in gradients), (lambda: None, 0))
