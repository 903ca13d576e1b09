"""Decides which of the trainings on record a new one goes on with, if any. It does no I/O.

A training that differs from a saved one is either that one after an edit, or another trial of the same job. The
trainings that began in one attempt are *siblings*, and show in which facts the job's trials differ. A training that
differs in one of those, or in a loop's variable, is another trial.
Any other difference is an edit, which the user must confirm.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..store.records import Facts, TrainingRecord
from .description import ARGUMENT, DATA, ENVIRONMENT, ESSENTIAL, GRADES, HINT, INCIDENTAL, LOOP, SEED, TRIAL, VARIABLE

TWINS = "nothing but its place in their order tells this training from another of the job's"


class Match(NamedTuple):
    """Says which earlier training a new one goes on with, and how they differ."""

    earlier: TrainingRecord | None = None  # as it was when it saved its newest state
    grave: tuple[str, ...] = ()  # differences that must be confirmed
    told: tuple[str, ...] = ()
    passed_over: TrainingRecord | None = None  # the nearest training with a state, if none is gone on with


class KnownTrainings(NamedTuple):
    """Holds what is known of the trainings in a folder of states."""

    records: list[TrainingRecord]  # oldest first
    saved: Mapping[int, str]  # by number, the token of each training's newest state; "" for a framework's checkpoint
    begun: Collection[int] = ()  # earlier in this attempt
    busy: Collection[int] = ()  # in another run that is alive
    is_shared: bool = False


def differences(one: Facts, other: Facts) -> dict[str, str]:
    """Return the grade of each fact that differs, by name, the most telling first.

    A fact that only one has was not seen in the other, unless it is an argument.
    """
    found = {}
    for name in {**one, **other}:
        both = [facts[name] for facts in (one, other) if name in facts]
        if len({digest for _, digest in both}) > 1 or (len(both) == 1 and name.startswith(ARGUMENT)):
            found[name] = max((grade for grade, _ in both), key=GRADES.index)
        elif len(both) == 1 and name.startswith(ENVIRONMENT):
            found[name] = HINT
    return dict(sorted(found.items(), key=lambda pair: GRADES.index(pair[1])))


def match(new: TrainingRecord, trainings: KnownTrainings) -> Match:
    """Return the earlier training that a new one is, or is an edit of."""
    alike = [each for each in trainings.records if each.is_discovered == new.is_discovered] or trainings.records
    latest = {each.number: each for each in alike}
    latest.update({each.number: each for each in alike if each.has_stepped})  # An edit that was refused has not.
    latest.update({each.number: each for each in alike if trainings.saved.get(each.number) == each.token})
    free = [each for each in latest.values() if each.number not in trainings.begun or _is_retry(new, each, trainings)]
    found = [each for each in (_compare(new, each, alike, trainings) for each in free) if each]

    def distance(earlier: TrainingRecord | None) -> tuple[bool, int]:
        assert earlier
        return earlier.run != new.run, len(differences(new.facts, earlier.facts))

    same = [each for each in found if not set(each.grave) - {TWINS}]
    edited = [each for each in found if each.earlier and each.earlier.number in trainings.saved]
    if same or edited:
        return min(same or edited, key=lambda each: distance(each.earlier))
    waiting = [each for each in free if each.number in trainings.saved and not _was_left(each.number, alike)]
    return Match(passed_over=min(waiting, key=distance, default=None))


def _was_left(number: int, records: list[TrainingRecord]) -> bool:
    """Return whether the job went on from this training to another, the last time that it began it."""
    last = [each for each in records if each.number == number][-1]
    return any(each.attempt == last.attempt and each.time > last.time for each in records)


def _is_retry(new: TrainingRecord, earlier: TrainingRecord, trainings: KnownTrainings) -> bool:
    """Return whether a training failed earlier in this attempt, and the job's own script has started it again."""
    last = [each for each in trainings.records if each.number == earlier.number][-1]
    has_failed = trainings.saved.get(last.number) == last.token or not last.has_stepped
    return has_failed and set(differences(new.facts, last.facts).values()) <= {INCIDENTAL}


def _compare(
    new: TrainingRecord, earlier: TrainingRecord, alike: list[TrainingRecord], trainings: KnownTrainings
) -> Match | None:
    """Return how a new training differs from an earlier one, or None if it is another trial's or another job's."""
    changed, is_twin = differences(new.facts, earlier.facts), False
    is_wanted_here = earlier.job == new.job or (
        earlier.number in trainings.saved and not (changed or trainings.is_shared)
    )
    if earlier.number in trainings.busy and not is_wanted_here:
        return None
    if any(name.startswith(LOOP) and grade == TRIAL for name, grade in changed.items()):
        return None
    attempts = {each.attempt: each for each in alike if each.number == earlier.number}
    for sibling in (each for each in alike if each.attempt in attempts and each.number != earlier.number):
        apart = differences(attempts[sibling.attempt].facts, sibling.facts)
        apart = {name: grade for name, grade in apart.items() if name in new.facts or name in changed}
        if any(name in changed for name, grade in apart.items() if grade == next(iter(apart.values()))):
            return None
        is_twin |= not apart
    if earlier.job == new.job:
        changed = {name: grade for name, grade in changed.items() if grade != INCIDENTAL}
    grave = [name for name, grade in changed.items() if grade in (TRIAL, ESSENTIAL, INCIDENTAL)]
    told = [name for name, grade in changed.items() if grade == VARIABLE]
    is_set_otherwise = any(name.startswith(ENVIRONMENT) for name in changed)
    if trainings.is_shared and earlier.job != new.job and (told or (grave and is_set_otherwise)):
        return None
    # Data that is drawn or split at random differs whenever the seed does.
    if DATA in grave and earlier.job == new.job and new.facts.get(SEED, ()) != earlier.facts.get(SEED):
        grave.remove(DATA)
        told.append(DATA)
    twins = (TWINS,) if is_twin and earlier.number in trainings.saved else ()
    return Match(earlier, (*map(describe, grave), *twins), tuple(map(describe, told)))


def describe(name: str) -> str:
    return f"{name} is not what it was"
