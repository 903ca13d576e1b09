"""Tracks a training whose objects the job has handed over, so that this rank can save it at any moment."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...probe import hooks, lifecycle
from ..notices import say
from .components import found, generators
from .components.data_position import DataPosition
from .components.kinds import FOUND, Component, ModuleComponent, OptimizerComponent, StateEntry
from .components.modes import Modes
from .errors import CannotSave, reason_of
from .load.doubling import Doubling
from .load.rate_check import RateCheck, rates_of
from .load.resumption import EARLY, Resumption
from .load.saved_state import SavedState
from .save import captures
from .save.frozen import FrozenWeights
from .save.rank_state import RankState
from .save.snapshots import Snapshots
from .store import journal, states
from .store.agreement import OWN
from .store.journal import BEGIN, END, key_of
from .tensors import device, replicas
from .tracking import exit_hold, resumes, starting_step, steps, training_end
from .tracking.between_updates import IN_A_GRAPH, BetweenUpdates
from .tracking.identity import TrainingIdentity
from .tracking.weight_checks import QueuedDigest

NOTHING_NEW = "it has taken no step since it began"

current: TrackedTraining | None = None


def install() -> None:
    steps.listeners.insert(0, lambda optimizer: current.updated(optimizer) if current else None)
    hooks.observe(torch.optim.Optimizer, "load_state_dict", after=lambda _, own, *rest: _job_has_loaded(own))
    hooks.observe(torch.nn.Module, "eval", _mode_set)
    os.register_at_fork(after_in_child=close)


def close() -> None:
    """Stop counting the steps and copying the state of the current training loop for `--resume`, if there is one."""
    global current
    closing, current = current, None
    if closing:
        closing.stop_tracking()


def _job_has_loaded(optimizer: Any) -> None:
    if current and not (current.resumption and current.resumption.is_loading):
        current.job_has_loaded(optimizer)


def _mode_set(*_: object) -> None:
    if current and current.resumption:
        current.resumption.undo_doubling()


class TrackedTraining:
    """Follows one training loop on this rank for `--resume`: counts its steps, and gathers its state to be saved."""

    def __init__(self, identity: TrainingIdentity, components: list[Component], *, has_loader: bool = True) -> None:
        """Set up to track these objects. With `has_loader`, a call of `begin` marks where each training step begins."""
        self._modules = [each for each in components if isinstance(each, ModuleComponent)]
        self.components = components = [*components, Modes(self._modules)]
        self.identity, self.has_loader = identity, has_loader
        generators.own = found.generators_in({c.name: c.loader for c in components if isinstance(c, DataPosition)})
        self.optimizers = {id(each.optimizer): each for each in components if isinstance(each, OptimizerComponent)}
        weights = {key: weight for each in self._modules for key, weight in each.weights.items()}
        for each in self.optimizers.values():
            each.name_weights(weights)
        self.weights = [*weights.values(), *(weight for each in self.optimizers.values() for weight in each.trained)]
        generators.devices = device.in_use(self.weights)
        self.signature = {key: text for each in components for key, text in each.signature().items()}
        self._captures = captures.CaptureHistory(lifecycle._file(journal.SUFFIX), components)
        self.step = self.update = 0
        self._obstacle = ""  # why nothing can be saved
        self.resumption: Resumption | None = None  # until the job is past the step that was saved
        self._holders: dict[int, str] = {}
        self._everyone = replicas.name_of(list(range(identity.world)))
        # What the supervisor needs to report for this rank if it dies. The keys are those of `RankState.report`.
        self._facts: dict[str, Any] = {"rank": identity.rank, "training": identity.number, "has_loader": has_loader}
        self._facts.update(parts=[], compared={}, draws={})
        self._queued_digests: dict[int, dict[str, QueuedDigest]] = {}  # for `compared`, by update and group
        self._snapshots, self._frozen = Snapshots(identity), FrozenWeights(self.weights)
        self._early: Doubling | None = None
        self._rate_check: RateCheck | None = None  # until the first update of a resumed job
        self._pid = os.getpid()
        self._counts: Counter[int] = Counter()
        self._base, self._must_recount = 0, False

    def start(self, saved: SavedState | None, own_step: int | None = None) -> int:
        """Load `saved`, unless the job has loaded a later checkpoint, begin tracking, and return the steps finished."""
        global current
        close()
        own_step = self._own_step() if own_step is None else own_step
        if saved and saved.step < own_step:
            say(f"the job's own checkpoint of step {own_step} is newer than the saved step {saved.step}")
        self.step = own_step
        if saved and saved.step >= own_step:
            self.resumption = Resumption(saved, self.components)
            self._rate_check = RateCheck(saved, self.components)
            self.step = saved.first_step
        current = self
        self._set_origins()
        for optimizer in self.optimizers.values():
            optimizer.follow_groups()  # Loading an exported file replaces them.
        for each in self.components:
            if isinstance(each, DataPosition):
                each.start_tracking()
        self._captures.journal.put_json(journal.SIGNATURE, self.signature)
        self._attempt(self._review)
        self.identity.announce()
        training_end.note(self.identity.number, is_finished=False)
        exit_hold.arm()
        return self.step

    def stop_tracking(self) -> None:
        for each in self.components:
            if isinstance(each, DataPosition):
                each.stop_tracking()
        self._captures.journal.close()
        if self.is_own_process:
            self.identity._replace(number=states.DISCOVERED).announce()  # A later failure can still save the model.

    @property
    def is_own_process(self) -> bool:
        return self._pid == os.getpid()

    def _own_step(self) -> int:
        return max(starting_step.find_origin(each.optimizer).step or 0 for each in self.optimizers.values())

    def _set_origins(self) -> None:
        for each in self.optimizers.values():
            starting_step.set_origin(each.optimizer, self.step)

    def job_has_loaded(self, optimizer: Any) -> None:
        """Forget the resumed state and count steps anew, as the job has loaded its own optimizer state."""
        if component := self.optimizers.get(id(optimizer)):
            component.follow_groups()
            self.resumption, self._rate_check, self._must_recount = None, None, True
            self._captures.clear()

    def _recount(self) -> None:
        self._must_recount = False
        counts = [starting_step.find_origin(each.optimizer).step for each in self.optimizers.values()]
        if None in counts:
            raise CannotSave("it has loaded a checkpoint of its own since, and nothing tells that one's step")
        self.step = max(filter(None, counts), default=0)
        self._set_origins()

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return the function's result. If it fails, tell the user and give up saving, but never disturb the job."""
        try:
            return None if self._obstacle else function(*args)
        except Exception as error:
            if hooks._from_signal_handler(error):
                raise
            self._give_up(reason_of(error))
            return None

    def _give_up(self, reason: str) -> None:
        self._obstacle = reason
        say(f"--resume cannot save this job: {reason}")

    # As a step begins.

    def arrive(self) -> None:
        """Restore the random generators, now that the job's loader is back at the saved position."""
        if self.resumption:
            self.resumption.arrive()

    def begin(self, again: bool = False) -> None:
        """Copy the small state, such as generators, as a step begins. `again` replaces this step's earlier copy."""
        self.prepare_begin(again)()

    def prepare_begin(self, again: bool = False) -> Callable[[], None]:
        """Copy the small state, such as generators, in case a step begins now; return a function to call if it does."""
        self.note_rates()
        is_taken = key_of(BEGIN, self.update) in self._captures.kept and not again
        if (
            is_taken
            or device.is_capturing()
            or (len(self.optimizers) > 1 and steps.is_mid_round(self.records().values()))
        ):
            return lambda: None
        taken = self._attempt(self._take, BEGIN, self.components)
        return lambda: self._begun(taken)

    def capture_of_step(self) -> captures.Capture | None:
        """Return the capture that was taken as the present step began."""
        return self._captures.kept.get(key_of(BEGIN, self.update))

    def note_rates(self) -> None:
        if self._rate_check:
            self._rate_check.note()

    def _begun(self, taken: captures.Capture | None) -> None:
        self._finish_resuming()
        if taken:
            self._base = self.update
            self._attempt(self._keep, taken)

    def _finish_resuming(self) -> None:
        if self.resumption and not self.resumption.awaits_update:
            self.resumption.finish()
            self._early = self.resumption.early
            self.resumption = None

    def _take(self, kind: int, components: list[Component]) -> captures.Capture:
        if self._must_recount:
            self._recount()
        return captures.take(kind, self.update, self.step, self._base, self.contents(kind, components))

    def contents(self, kind: int, components: list[Component]) -> dict[str, Any]:
        """Return the small state for a capture of this kind, by name."""
        return captures.contents(components, with_generators=components is self.components)

    def _keep(self, taken: captures.Capture) -> None:
        in_flight = sum(len(record.queued_steps) for record in self.records().values()) if generators.devices else 0
        self._captures.keep(taken, in_flight)
        if self._queued_digests:
            self._note_digests()
        if taken.entry.kind == (BEGIN if self.has_loader else END) and self.update and not self.resumption:
            self._take_snapshot_if_due()

    def _take_snapshot_if_due(self) -> None:
        if self._snapshots.is_due(self.step, self._steps_taken()):
            for gpu in generators.devices:  # This may be stuck for good, so it comes before we take any lock.
                torch.cuda.current_stream(gpu).synchronize()
            state = self._rank_state(self.update, ahead=0, is_saving=True)
            state.captures = list(self._captures.kept.values())
            self._snapshots.take(state)

    # As an update ends.

    def records(self) -> dict[Any, steps.OptimizerRecord]:
        """Return the step count and weight samples kept for each optimizer that has taken a step, by optimizer."""
        optimizers = (each.optimizer for each in self.optimizers.values())
        return {each: steps.records[each] for each in optimizers if each in steps.records and steps.records[each].steps}

    def updated(self, optimizer: Any) -> None:
        """Count an `optimizer.step()` that is ending, and copy the small state that it changes, such as settings."""
        component = self.optimizers.get(id(optimizer))
        if not component:
            if not (steps.records[optimizer].wrapped or self._obstacle):
                self._give_up(f"a {type(optimizer).__name__} takes steps that `resume` was not given")
            return
        if steps.records[optimizer].captured:
            if not self._obstacle:
                self._give_up(IN_A_GRAPH)
            return
        if self._must_recount:
            self._attempt(self._recount)
        self.update += 1
        count, before = self._counts[id(optimizer)] + 1, self._steps_taken()
        self._counts[id(optimizer)] = count
        self.step += self._steps_taken() - before
        ends_step = not count % component.updates_per_step
        if self._early:
            resumes.tell(*map(EARLY.format, self._early.finish()))
            self._early = None
        check = self._rate_check
        if check and not (self.resumption and self.resumption.has_updates_to_come(component.name)):
            check.check(component.name)
        if self.resumption and self.resumption.awaits_update:
            self.replace_update(component.name if ends_step else "")
        if check and not (self.resumption and self.resumption.awaits_update):
            self._rate_check = None
            resumes.confirm()
        if ends_step:
            self._facts["last"] = component.name
            self._attempt(self._capture_update)

    def replace_update(self, finished: str) -> None:
        """Put the saved result in place of an update that has been repeated. `finished` names a finished optimizer."""
        assert self.resumption
        self.resumption.replace_update(finished)
        if not self.resumption.awaits_update:
            self.step = self.resumption.saved.step

    def _steps_taken(self) -> int:
        return max(self._counts[key] // each.updates_per_step for key, each in self.optimizers.items())

    def _capture_update(self) -> None:
        rounds = self._steps_taken()
        trained = [each.follow_growth() for each in self.optimizers.values()]
        if any(trained):
            for each in self._modules:
                each.note_trained({id(weight) for part in self.optimizers.values() for weight in part.trained})
        if any(trained) or not rounds & (rounds - 1):
            self._review()
        self._keep(self._take(END, self.captured_at_update() if self.has_loader else self.components))

    def captured_at_update(self) -> list[Component]:
        return [each for each in self.components if each.changes_in_update]

    def _review(self) -> None:
        """Check that the training's objects can still be saved, and log their files. Too slow for every step."""
        for each in self.components:
            each.review()
        self._captures.review()
        generators.devices = list(dict.fromkeys(generators.devices + device.in_use(self.weights)))
        if self.update:
            self._check_optimizers()
            self._holders = self._holders or replicas.holders(self.weights)
            is_first = not self._facts["parts"]
            size = self._note_groups()
            if is_first:
                is_replicated = self._facts["parts"] == [self._everyone]
                self._snapshots.prepare(size, is_replicated=is_replicated, is_on_gpu=bool(generators.devices))
                say(self._coverage(), is_routine=True)
        self._captures.journal.put_json(journal.FACTS, self._facts)

    def _check_optimizers(self) -> None:
        for each in self.optimizers.values():
            if not each.is_as_given():
                raise CannotSave(f"`{each.name}` trains other weights than it did when `resume` was called")

    def _note_groups(self) -> int:
        """Record which files this rank would write, with checksums that show if a replica could. Return their size."""
        state = self._rank_state(self.update, ahead=0)
        self._facts["parts"] = list(state.values)
        self._facts["dispensable"] = state.dispensable_groups([w for o in self.optimizers.values() for w in o.trained])
        self._facts["has_buffers"] = any(each.has_buffers for each in self.components)
        for group in state.values:
            list(state.items(group))  # This raises now for what could not be written later.
        state.announce_size(self._frozen.weights)
        if self.identity.world > 1:
            shared = (group for group in state.values if not group.startswith("rank-"))
            self._queued_digests[self.update] = {group: QueuedDigest(state.compared_tensors(group)) for group in shared}
            self._facts["draws"] = {**self._facts["draws"], str(self.update): generators.digests()}
        return state.size

    def _note_digests(self) -> None:
        """Put into the journal the oldest checksums that were queued, if the GPU has come to them."""
        update = min(self._queued_digests)
        found = {group: digest.result() for group, digest in self._queued_digests[update].items()}
        if None not in found.values():
            del self._queued_digests[update]
            self._facts["compared"][str(update)] = found
            self._captures.journal.put_json(journal.FACTS, self._facts)

    def _coverage(self) -> str:
        """Return the line that tells the user what is saved, and what a fault would cost."""
        names = ", ".join(each.name.removeprefix(FOUND) for each in self.components if not each.name.startswith("_"))
        text, groups = f"--resume saves {names} and the random generators", self._facts["parts"]
        lacks = [] if self.has_loader else ["the position in the data, as it cannot follow the job's loop"]
        why = f" There are no snapshots, as {self._snapshots.obstacle}"
        if cost := self._snapshots.describe():
            text += f"; {cost}"
        elif self.identity.world == 1 or any(group.startswith("rank-") for group in groups):
            lacks.append(f"a killed rank's state, which has no replica.{why}")
        elif own := [f"`{group.removeprefix(OWN)}`" for group in groups if group.startswith(OWN)]:
            lacks.append(f"a killed rank's {', '.join(own)}, unless other ranks have the same.{why}")
        elif self._snapshots.spans_nodes:
            text += "; a lost node costs at most one step, since other nodes have replicas"
        else:
            lacks.append(f"anything if the node is lost.{why}")
        inexact = [f"Inexact: {caveat}" for caveat in self.caveats()]
        return ". ".join([text, *(f"It cannot save {each}" for each in lacks), *inexact])

    def caveats(self) -> list[str]:
        return [caveat for each in self.components for caveat in each.caveats()] + replicas.caveats(self.weights)

    def entries_at_save(self) -> list[StateEntry]:
        """Return what is written only if this rank lives to write it. No replica is expected to have it."""
        return []

    def _rank_state(
        self, update: int, ahead: int, is_saving: bool = False, gpu_at: captures.Capture | None = None
    ) -> RankState:
        groups: dict[str, list[StateEntry]] = {}
        for each in self.components:
            for entry in each.entries(ahead):
                known = self._everyone if each.is_alike_everywhere else self._holders.get(id(entry.like))
                groups.setdefault(known or OWN + each.name, []).append(gpu_at.as_it_was(entry) if gpu_at else entry)
        for entry in self.entries_at_save() if is_saving else ():
            groups[OWN + entry.key] = [entry]
        state = RankState(self.identity, update, groups)
        state.signature, tail = self.signature, {"moved": [], "last": self._facts["last"]}
        state.report.update(self._facts, step=self.step, doubts=self.caveats(), tail=tail)
        return state

    # On the writer's thread: see `writer.Savable`.

    def has_begun_step(self) -> bool:
        return not self.has_loader or key_of(BEGIN, self.update) in self._captures.kept

    def queued_work(self) -> int:
        unready = [each for each in list(self._captures.kept.values()) if not each.is_ready]
        return len(unready) + sum(record.unpassed_fences() for record in self.records().values())

    def pause(self) -> BetweenUpdates:
        if self._obstacle or not self.update or self.resumption:
            raise CannotSave(self._obstacle or NOTHING_NEW)
        return BetweenUpdates(self.records(), self.rounds_to_finish())

    def rounds_to_finish(self) -> list[steps.OptimizerRecord]:
        """Return the optimizers that must all have taken a step, or none of them, for the state to be whole."""
        return list(self.records().values())

    def state_to_save(self, pause: BetweenUpdates) -> RankState:
        history, update = self._captures, self.update - pause.ahead
        if not (ended := history.kept.get(key_of(END, update))):
            raise CannotSave(
                "it is in the middle of an optimizer step, so the state is torn" if update else NOTHING_NEW
            )
        self._check_optimizers()
        taken = [each for each in list(history.kept.values()) if each.entry.update <= update and each.is_ready]
        caveats, has_changed = pause.check_unchanged(), history.have_untrained_changed(update)
        begun = history.kept.get(key_of(BEGIN, update))
        early = history.owners_of(history.untrained_changed_since(begun)) if begun and begun in taken else []

        def verify() -> None:
            if history.have_untrained_changed(update) != has_changed:
                raise CannotSave("it changed weights that no optimizer trains while they were being copied")

        gpu_at = begun if begun and (begun in taken or has_changed) else ended
        ahead = max(pause.ahead, 1) if pause.is_behind else 0
        state = self._rank_state(update, ahead, is_saving=True, gpu_at=gpu_at if history.is_ahead_of(gpu_at) else None)
        state.report["step"] = ended.entry.step
        state.captures, state.verify, state.frozen = taken, verify, self._frozen.unchanged()
        state.report["doubts"] += caveats
        state.report["tail"].update(moved=has_changed, early=early)
        state.report["tail"]["rates"] = {} if pause.is_behind else rates_of(self.components)
        return state
