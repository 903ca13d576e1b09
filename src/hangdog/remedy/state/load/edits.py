"""Lets a hyperparameter that the user has edited take the place of the saved one, under `--allow-inexact`.

A learning rate under a scheduler is scaled, so that the schedule goes on from its new base. A value that the job sets
by itself at each step needs no help.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..store.records import Facts
from ..tracking import description, starting_step

_before: Facts = {}  # the facts that have been edited, as they were
_first_settings: dict[str, list[dict[str, Any]]] = {}  # of each optimizer's groups, by its name


def note(before: Facts, optimizers: Mapping[str, Any]) -> None:
    """Remember the edits of the training that begins."""
    global _before, _first_settings
    _before = before
    _first_settings = {name: description.first_settings.get(each, []) for name, each in optimizers.items()}


def applied(captured: dict[str, Any]) -> dict[str, Any]:
    """Return the small state that was saved of each object, by its name, with the edited values in it."""
    if not _before:
        return captured
    held = starting_step.nested_values(captured)
    schedulers = [each for each in held if isinstance(each, dict) and "last_epoch" in each]
    for number, scheduler in enumerate(schedulers):
        for key in [key for key in scheduler if description.schedule_name(number, key) in _before]:
            del scheduler[key]  # It keeps its own.
    for name, groups in _first_settings.items():
        for index, (first, saved) in enumerate(zip(groups, captured.get(name) or ())):
            for key, value in first.items():
                is_scheduled = key == "lr" and "initial_lr" in saved
                old = saved.get("initial_lr" if is_scheduled else key)
                if _before.get(description.setting_name(name, index, key)) != description.fact_of_setting(old):
                    continue
                saved.update({"lr": saved["lr"] * value / old, "initial_lr": value} if is_scheduled else {key: value})
                for bases in (each.get("base_lrs", []) for each in schedulers if is_scheduled):
                    bases[index : index + 1] = [value if base == old else base for base in bases[index : index + 1]]
    return captured
