"""Tracks a training whose loop a framework owns, with the plain state that the job keeps around that loop.

That is the script's variables, the attributes of its callbacks and modules, and how much it has written to its files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ....probe import hooks
from .. import tracked
from ..components import found
from ..components.kinds import Component, StateEntry
from ..hand_written import job_logs
from ..hand_written.variables import JobVariables, ids_of, objects_within
from ..load.saved_state import SavedState
from ..store.journal import BEGIN
from ..tracking import frames, resumes
from ..tracking.identity import TrainingIdentity

VARIABLES, LOGS, AT_SAVE = "_variables", "_logs", "_at_save"  # their keys in a capture, and among the shards
KEEP_PLAIN = "Keep it as plain data or tensors, or make it before training. To go on without it, add --allow-inexact."


def restore_early(saved: SavedState, components: list[Component]) -> None:
    """Restore what the job's hooks expect to see as training begins, and let them repeat no line in its files."""
    start = saved.captured(saved.own["start"])
    for each in components:
        if start.get(each.name) is not None:
            each.restore(start[each.name])
    job_logs.expect((saved.captured(saved.manifest["end"]) if saved.manifest["again"] else start).get(LOGS, {}))
    job_logs.is_repeating = True


def named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Return callbacks by the names of their classes, which stay the same when the job adds or removes another."""
    by_name: dict[str, Any] = {}
    for each in callbacks:
        name = type(each).__name__
        while name in by_name:
            name += "'"
        by_name[name] = each
    return by_name


class FrameworkTraining(tracked.TrackedTraining):
    """Follows a training under the Trainer or Lightning."""

    def __init__(
        self,
        identity: TrainingIdentity,
        given: list[Component],
        callbacks: dict[str, Any],
        owners: dict[str, Any],
        claimed: list[Any],
        skipped: dict[str, frozenset[str]],
    ) -> None:
        """Track these components, and the modules that `callbacks` hold, such as an average of the weights.

        The attributes of `owners` are saved, but for those `skipped` for each. `claimed` objects are not looked into.
        """
        things = [each.thing for each in given if each.thing is not None]
        held = {f"{name}.{key}": part for name, each in callbacks.items() for key, part in vars(each).items()}
        modules = {name: part for name, part in held.items() if isinstance(part, torch.nn.Module)}
        super().__init__(identity, given + found.components_beside(given, things, modules))
        handed = {each.name: each.thing for each in self._modules}
        self._owners, self._skipped, self._stack = owners, skipped, frames.of_job()
        self._objects = {**objects_within(handed), **dict(self._attributes())}
        things += [*claimed, *handed.values(), *owners.values()]
        self._variables = JobVariables(ids_of(things, self.weights), self._objects)
        self._afterwards: list[Callable[[], object]] = []  # what is restored once a repeated step is over
        self.is_review_due = False  # An evaluation or the end of an epoch may have changed what stood still so far.
        self.notes: Callable[[], dict[str, Any]] = dict  # for the next attempt, if this rank lives to write them
        self.earlier_notes: dict[str, Any] = {}

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for name, owner in self._owners.items():
            held = vars(owner)
            yield from ((f"{name}:{key}", held[key]) for key in held.keys() - self._skipped.get(name, ()))

    def _read_attributes(self) -> None:
        attributes = dict(self._attributes())
        self._objects.update(attributes)
        self._variables.watch(["model", *attributes])

    def contents(self, kind: int, components: list[Component]) -> dict[str, Any]:
        self._read_attributes()
        if kind == BEGIN:
            is_forced, self.is_review_due = self.is_review_due or not self.update & (self.update - 1), False
            self._variables.review_if_due(self._stack, [], is_forced)
        own = {VARIABLES: self._variables.capture(self._stack), LOGS: job_logs.sizes()}
        return {**super().contents(kind, components), **own}

    def entries_at_save(self) -> list[StateEntry]:
        return [StateEntry(AT_SAVE, {**self._variables.at_save(), **self.notes()}, is_extra=True)]

    def rewind(self) -> None:
        """Restore all once more, now that the hooks which lead up to the saved step have run again."""
        if self.resumption:
            saved = self.resumption.saved
            self.earlier_notes = saved.value(AT_SAVE, self.weights) if saved.has(AT_SAVE) else {}
            self.resumption.arrive(reloads=True)
            self._restore_variables(saved.own["start"], is_final=not self.resumption.awaits_update)

    def replace_update(self, finished: str) -> None:
        super().replace_update(finished)
        if self.resumption and not self.resumption.awaits_update:
            self._restore_variables(self.resumption.saved.manifest["end"], is_final=True)

    def _restore_variables(self, key: str, is_final: bool) -> None:
        """Restore the variables of a capture. In a step that runs again, only those at its update are final."""
        assert self.resumption
        saved = self.resumption.saved
        trees = saved.captured(key).get(VARIABLES)
        if trees is None:
            resumes.tell("the state is of an earlier release, which did not save what callbacks and metrics hold")
        elif not saved.has_own(key):
            resumes.tell("what callbacks and metrics held was lost with a rank that had not finished its step")
        else:
            self._read_attributes()
            restorer = self._variables.restorer(self._stack, self.earlier_notes.get("large"))
            restorer.is_repeated_step = key != saved.own["start"]
            try:
                self._variables.restore(self._stack, trees, self.earlier_notes.get("late", {}), restorer, frozenset())
            except Exception as error:
                restorer.lost.append(restorer.name)
                hooks.count_failure("restorer", type(error).__name__)
            for name, value in self._objects.items():
                owner, _, attribute = name.partition(":")
                if attribute and owner in self._owners:
                    vars(self._owners[owner])[attribute] = value
            self._afterwards = restorer.afterwards
            if is_final:
                resumes.tell(*restorer.doubts)
                resumes.stop(*(f"`{name}` could not be restored" for name in restorer.lost), advice=KEEP_PLAIN)
        if is_final:
            hooks.quietly(job_logs.arrive)

    def _finish_resuming(self) -> None:
        if self.resumption and not self.resumption.awaits_update:
            for restore in self._afterwards:
                restore()
        super()._finish_resuming()

    def stop_tracking(self) -> None:
        job_logs.expect({})
        self._stack = []
        super().stop_tracking()
