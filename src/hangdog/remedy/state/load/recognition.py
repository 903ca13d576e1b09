"""Recognises a training as it begins: it finds the earlier one that this goes on with, and puts the new one on record.

Rank 0 decides for all ranks, since a seed or a shard of the data may differ from rank to rank.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ....probe import hooks, lifecycle, page
from ...notices import say
from ..components.kinds import Component
from ..errors import CannotResume
from ..store import records, shards, states
from ..store.records import Facts, TrainingRecord
from ..tensors import replicas
from ..tracking import description, identity, matching, resumes, steps
from . import edits

FIRST_NUMBER = 1 << 20  # States that have no record were numbered by their order.


class Recognition(NamedTuple):
    """Says what is known of the training that has just begun, and of its earlier attempts."""

    record: TrainingRecord
    saved_step: int = 0  # of its newest state
    has_export: bool = False  # the file that HANGDOG_RESUME_FROM names is not known to be another training's
    has_trained: bool = False  # in an earlier attempt of this job
    was_cut_short: bool = False  # it was the last to begin in that attempt


latest: Recognition | None = None
_entered: tuple[Facts, int | None] | None = None


def forget() -> None:
    """Forget the parent's training, in a child that it has forked."""
    global latest
    latest = None


def enter(settings: Mapping[str, Any]) -> int | None:
    """Describe the training that a framework is about to set up, by its call and these plain settings.

    Return the number of the earlier training that it goes on with, or None. No process group is needed.
    """
    global _entered
    if not (run := records.this_run()):
        return None
    facts = {**_facts_of_call(), **description.of_settings(settings)}
    trainings, found = _read(run)
    match = matching.match(_new_record(run, "", facts), trainings)
    number = match.earlier.number if match.earlier and matching.TWINS not in match.grave else None
    _entered = facts, number
    return _unrecorded(run, trainings, found, identity.trainings_begun()) if number is None else number


def of_handed_over(components: list[Component], ordinal: int) -> identity.TrainingIdentity:
    """Recognise the training of these objects on every rank, and return its identity."""
    global _entered
    (facts, number), _entered, (rank, world) = _entered or (None, None), None, replicas.rank_and_world()
    key = _next_key(rank, world) if world > 1 else ""
    if rank == 0:
        facts = {**(facts or _facts_of_call()), **(hooks.quietly(_facts_of_components, components) or {})}
        decision = _decide(os.urandom(6).hex(), facts, ordinal=ordinal, only=number)
        if world > 1:
            identity.world_store().set(key, json.dumps(decision))
    else:
        decision = json.loads(identity.world_store().get(key))
    record = _adopt(decision)
    edits.note(decision["edited"], _optimizers(components))
    return identity.TrainingIdentity(record.number, record.token, rank, world)


def _next_key(rank: int, world: int) -> str:
    """Return the key in the process group's store under which rank 0 puts its next decision.

    The store does the counting, since torchrun's agents on several nodes may each count their restarts otherwise.
    """
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(world)
    topic = identity.store_key("trainings") if is_one_node else f"hangdog/trainings-of-{world}"
    return f"{topic}/{identity.world_store().add(f'{topic}/rank-{rank}', 1)}"


def of_discovered(token: str, optimizers: list[Any], *, is_called: bool) -> None:
    """Recognise a training whose objects hangdog finds by itself. No rank waits for another, which may never train.

    With `is_called`, the job is in `hangdog.resume()`, and not within its loop.
    """
    named = {f"optimizer{index or ''}": each for index, each in enumerate(optimizers)}
    facts = _facts_of_call() if is_called else description.of_command()
    facts.update(description.of_objects(named, [], [], []))
    decision = _decide(token, facts, ordinal=None)
    if replicas.rank_and_world()[0]:
        decision.update(grave=[], told=[], passed_over="")
    _adopt(decision)


def put_on_record(**changes: Any) -> None:
    """Change the record of the training that began last, and have rank 0 write it."""
    if latest and (run := records.this_run()):
        vars(latest.record).update(changes)
        if replicas.rank_and_world()[0] == 0:
            hooks.quietly(latest.record.write, Path(run.root))


def _facts_of_call() -> Facts:
    return {**(hooks.quietly(description.of_command) or {}), **(hooks.quietly(description.of_call) or {})}


def _optimizers(components: list[Any]) -> dict[str, Any]:
    return {each.name: each.optimizer for each in components if hasattr(each, "optimizer")}


def _facts_of_components(components: list[Component]) -> Facts:
    held: list[Any] = components
    optimizers = _optimizers(components)
    schedulers = [scheduler for each in optimizers.values() for scheduler in steps.schedulers(each)]
    modules = [each.module for each in held if each.is_trained and hasattr(each, "module")]
    loaders = [each.loader for each in held if hasattr(each, "loader")]
    loaders += [loader for each in held for loader in getattr(each, "loaders", ())]
    return description.of_objects(optimizers, schedulers, modules, loaders)


def _new_record(run: records.RunIdentity, token: str, facts: Facts, is_discovered: bool = False) -> TrainingRecord:
    attempt = f"{identity.launchers_round()}/{os.path.basename(lifecycle._folder)}"
    number = FIRST_NUMBER + int.from_bytes(os.urandom(5), "little")
    return TrainingRecord(token, number, facts, is_discovered, run.name, run.job, attempt, time.time())


def _begun_mark(number: int) -> Path:
    """Return the file which shows that this rank has begun a training in this attempt, in whichever process."""
    place = identity.launchers_round(), os.environ.get("LOCAL_RANK", "0")
    return Path(lifecycle._folder, "-".join(["begun", *place, str(number)]))


def _read(run: records.RunIdentity) -> tuple[matching.KnownTrainings, dict[Path, states.Document]]:
    """Return what is known of the trainings in the folder, and the manifests of its states, the newest first."""
    root = Path(run.root)
    try:
        known, found = records.read_all(root), dict(states.complete(root))
    except shards.DamagedState as error:
        raise CannotResume(f"{error}. To start afresh, use another --dir") from None
    numbers = {each.token: each.number for each in known}
    saved = {number: "" for number in numbers.values() if states.checkpoint_notes(root, number)}
    saved.update({numbers[token]: token for token in map(records.token_of, reversed(found)) if token in numbers})
    runs = {each.number: each.run for each in known}
    alive = {name for name in set(runs.values()) - {run.name} if records.is_alive(root, name)}
    begun = {number for number in runs if _begun_mark(number).exists()}
    busy = {number for number in runs if runs[number] in alive}
    return matching.KnownTrainings(known, saved, begun, busy, run.is_shared), found


def _unrecorded(
    run: records.RunIdentity, trainings: matching.KnownTrainings, found: dict[Path, states.Document], ordinal: int
) -> int | None:
    """Return the number of a saved training that has no record: an earlier release's by its order, or a copied one."""
    numbers = {each["training"] for each in found.values()}
    numbers.update([ordinal] if states.checkpoint_notes(Path(run.root), ordinal) else [])
    numbers -= {each.number for each in trainings.records}
    return min((each for each in numbers if each == ordinal or each >= FIRST_NUMBER), default=None)


def _decide(token: str, facts: Facts, *, ordinal: int | None, only: int | None = None) -> dict[str, Any]:
    """Match a new training with those on record, and return the result as plain data for the other ranks."""
    run = records.this_run()
    assert run
    new, (trainings, found) = _new_record(run, token, facts, is_discovered=ordinal is None), _read(run)
    trainings = trainings._replace(records=[each for each in trainings.records if each.token != token])
    candidates = [each for each in trainings.records if only in (None, each.number)]
    match = matching.match(new, trainings._replace(records=candidates, busy=trainings.busy if only is None else ()))
    earlier, passed_over = match.earlier, match.passed_over
    if earlier:
        new.number = earlier.number
    elif ordinal is not None and (number := _unrecorded(run, trainings, found, ordinal)) is not None:
        new.number, passed_over = number, None
    numbers = {each.token: each.number for each in trainings.records}
    owners = {folder: numbers.get(records.token_of(folder)) for folder in found}
    exported = (owners[folder] for folder in found if found[folder]["training"] == states.DISCOVERED)
    last = max((each for each in trainings.records if each.job == new.job), key=lambda each: each.time, default=None)
    own = [each for each in trainings.records if each.number == new.number]
    new.checkpoint = max((each.checkpoint for each in own if each.job == new.job), default=0)
    new.weights = next((each.weights for each in own if each.weights), [])
    replaced = {token for each in own for token in each.replaces}
    before_now = (each for each in own if each.run == new.run and each.attempt != new.attempt)
    new.replaces = [each.token for each in before_now if each.token not in replaced and not new.is_discovered]
    before = earlier.facts if earlier and match.grave else {}
    return {
        "edited": {name: before[name] for name in matching.differences(facts, before) if name in before},
        "record": vars(new),
        "saved_step": max((found[folder]["step"] for folder in found if owners[folder] == new.number), default=0),
        "has_export": next(exported, None) in (None, new.number),
        "has_trained": any(each.has_stepped and each.job == new.job for each in own),
        "was_cut_short": bool(last and last.number == new.number),
        "grave": match.grave,
        "told": match.told,
        "passed_over": _why_another(new, passed_over, trainings) if passed_over else "",
        "is_own_job": bool(passed_over and passed_over.job == new.job),
    }


def _why_another(new: TrainingRecord, other: TrainingRecord, trainings: matching.KnownTrainings) -> str:
    first = next(iter(matching.differences(new.facts, other.facts)), None)
    why = "another run is still at work on it" if other.number in trainings.busy or not first else f"{first} differs"
    return f"this training begins at step 0, since the state that is saved is another's: {why}"


def _adopt(decision: dict[str, Any]) -> TrainingRecord:
    """Act on the decision: report what it says, and put the training on record."""
    global latest
    if latest and page.notes.get("trainings", {}).get(latest.record.number):
        put_on_record(has_finished=True)
    record = TrainingRecord(**decision["record"])
    latest = Recognition(record, **{name: decision[name] for name in Recognition._fields[1:]})
    resumes.expect(decision["grave"], decision["told"])
    if (text := decision["passed_over"]) and os.environ.get(states.VARIABLE):
        if decision["is_own_job"]:
            resumes.begin(0)
            resumes.tell(text)
        else:
            say(text, is_routine=True)
    _begun_mark(record.number).touch()
    put_on_record()
    return record
