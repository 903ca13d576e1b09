"""One training as this rank follows it: its parts, its count of steps, and its marks."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...probe import hooks, lifecycle, page, wire
from .. import say
from .components import generators
from .components.data_position import Place
from .components.kinds import Optimizer, Part, Weights
from .load.saved_state import Resumption, Saved, Training
from .save import captures, snapshots, writer
from .save.discovery import Refusal
from .store import journal
from .store.journal import BEGIN, END, key_of
from .tensors import replicas
from .tracking import exit_hold, starting_step, steps, training_end

current: Session | None = None


def install() -> None:
    steps.listeners.insert(0, lambda optimizer: current.updated(optimizer) if current else None)
    hooks.observe(torch.optim.Optimizer, "load_state_dict", after=lambda _, own, *rest: _job_has_loaded(own))
    hooks.observe(torch.nn.Module, "eval", _mode_set)
    os.register_at_fork(after_in_child=close)


def close() -> None:
    global current
    closing, current = current, None
    if closing:
        closing.let_go()


def _job_has_loaded(optimizer: Any) -> None:
    if current and not (current.resumption and current.resumption.is_loading):
        current.job_has_loaded(optimizer)


def _mode_set(*_: object) -> None:
    if current:
        current.has_evaluated = True


class Session:
    def __init__(self, training: Training, parts: list[Part], has_loader: bool) -> None:
        """`has_loader`: something will call `begin`. Otherwise each mark is taken as an update ends."""
        self.training, self.parts, self.has_loader = training, parts, has_loader
        self.optimizers = {id(part.stepper): part for part in parts if isinstance(part, Optimizer)}
        weights = {key: p for part in parts if isinstance(part, Weights) for key, p in part.weights.items()}
        for part in self.optimizers.values():
            part.name_weights({id(weight): key for key, weight in reversed(weights.items())})
        self.weights = [*weights.values(), *(weight for part in self.optimizers.values() for weight in part.trained)]
        generators.devices = {weight.device for weight in self.weights if weight.is_cuda}
        self.outline = {key: text for part in parts for key, text in part.outline().items()}
        self.marks = captures.Marks(lifecycle._file(journal.SUFFIX), parts)
        self.step = self.update = 0
        self.obstacle = ""  # why nothing can be saved
        self.resumption: Resumption | None = None  # until the job is back on new ground
        self.holders: dict[int, str] = {}
        self.facts: dict[str, Any] = {"rank": training.rank, "training": training.number, "has_loader": has_loader}
        self.facts.update(parts=[], compared={})
        self.snapshots = snapshots.Snapshots(self)
        self.has_evaluated = self.is_hand_written = False
        self.update_site: tuple[int, list[tuple[Any, int]], int] = (0, [], 0)  # its thread, its stack, batches so far
        self._pid = os.getpid()
        self._counts: Counter[int] = Counter()
        self._base, self._must_recount = 0, False

    def start(self, saved: Saved | None, own_step: int | None = None) -> int:
        """Load the state, unless the job has loaded a later one. Gives the steps that need not be taken again."""
        global current
        close()
        own_step = self._own_step() if own_step is None else own_step
        if saved and saved.step < own_step:
            say(f"the job's own checkpoint of step {own_step} is newer than the saved step {saved.step}")
        self.step = own_step
        if saved and saved.step >= own_step:
            self.resumption = Resumption(saved, self.parts, self.outline)
            self.step = saved.first_step
        current = self
        self._set_origins()
        for part in self.parts:
            if isinstance(part, Place):
                part.follow()
        self.marks.journal.put_json(journal.OUTLINE, self.outline)
        self._attempt(self._review)
        page.note(session=(self.training.session, self.training.rank, self.training.world))
        training_end.note(self.training.number, is_finished=False)
        exit_hold.arm()
        return self.step

    def let_go(self) -> None:
        for part in self.parts:
            if isinstance(part, Place):
                part.let_go()
        self.marks.journal.close()
        if self._pid == os.getpid():
            page.note(session=None)

    def _own_step(self) -> int:
        return max(starting_step.find_origin(part.stepper).step or 0 for part in self.optimizers.values())

    def _set_origins(self) -> None:
        for part in self.optimizers.values():
            starting_step.set_origin(part.stepper, self.step)

    def job_has_loaded(self, optimizer: Any) -> None:
        """The job goes on from a checkpoint of its own after all."""
        if part := self.optimizers.get(id(optimizer)):
            part.follow_groups()
            self.resumption, self._must_recount = None, True
            self.marks.kept.clear()

    def _recount(self) -> None:
        self._must_recount = False
        counts = [starting_step.find_origin(part.stepper).step for part in self.optimizers.values()]
        if None in counts:
            raise Refusal("it has loaded a checkpoint of its own since, and nothing tells that one's step")
        self.step = max(filter(None, counts), default=0)
        self._set_origins()

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """A failure costs the saving, and never the job."""
        try:
            return None if self.obstacle else function(*args)
        except Exception as error:
            if hooks._from_signal_handler(error):
                raise
            self.obstacle = writer.reason_of(error)
            say(f"--resume cannot save this job: {self.obstacle}")
            return None

    # As a step begins.

    def arrive(self) -> None:
        """The job has come to the place at which its mark was taken."""
        if self.resumption:
            self.resumption.arrive()

    def begin(self, again: bool = False) -> None:
        self.prepare_begin(again)()

    def prepare_begin(self, again: bool = False) -> Callable[[], None]:
        """Take the mark, if this is the first call since an update. It counts once the result is called."""
        if key_of(BEGIN, self.update) in self.marks.kept and not again:
            return _nothing
        if len(self.optimizers) > 1 and steps.is_mid_round(self.records().values()):
            return _nothing
        taken = self._attempt(self._take, BEGIN, self.parts)
        return lambda: self._begun(taken)

    def _begun(self, taken: captures.Taken | None) -> None:
        self._leave_old_ground()
        if taken:
            self._base = self.update
            self._attempt(self._keep, taken)

    def _leave_old_ground(self) -> None:
        if self.resumption and not self.resumption.awaits_update:
            self.resumption.finish()
            self.resumption = None

    def _take(self, kind: int, parts: list[Part]) -> captures.Taken:
        if self._must_recount:
            self._recount()
        values = captures.contents(parts, with_generators=parts is self.parts)
        return captures.take(kind, self.update, self.step, self._base, values)

    def _keep(self, taken: captures.Taken) -> None:
        in_flight = sum(len(record.flights) for record in self.records().values()) if generators.devices else 0
        self.marks.keep(taken, in_flight)
        if taken.mark.kind == (BEGIN if self.has_loader else END) and self.update and not self.resumption:
            self.snapshots.take_if_due()

    # As an update ends.

    def records(self) -> dict[Any, steps.OptimizerRecord]:
        """Of the optimizers that have stepped."""
        steppers = (part.stepper for part in self.optimizers.values())
        return {each: steps.records[each] for each in steppers if each in steps.records and steps.records[each].steps}

    def updated(self, optimizer: Any) -> None:
        part = self.optimizers.get(id(optimizer))
        if not part:
            if not steps.records[optimizer].wrapped:
                self._attempt(_refuse, f"a {type(optimizer).__name__} takes steps that `resume` was not given")
            return
        if not self.has_loader:
            self._leave_old_ground()
        if self._must_recount:
            self._attempt(self._recount)
        self.update += 1
        if self.update == 1 and self.is_hand_written:
            hooks.quietly(training_end.examine_loops, self.training.number)
        count, before = self._counts[id(optimizer)] + 1, self._rounds()
        self._counts[id(optimizer)] = count
        self.step += self._rounds() - before
        ends_step = not count % part.updates_per_step
        if self.resumption and self.resumption.awaits_update:
            self.resumption.replace_update(part.name if ends_step else "")
        if ends_step:
            self.facts["last"] = part.name
            self._attempt(self._mark_update)

    def _rounds(self) -> int:
        return max(self._counts[key] // part.updates_per_step for key, part in self.optimizers.items())

    def _mark_update(self) -> None:
        rounds = self._rounds()
        if not rounds & (rounds - 1):
            self._review()
        if not self.has_loader:
            self.has_evaluated = False
            self.update_site = (writer.this_thread(), writer.lines_of(sys._getframe()), page.counters[wire.BATCHES])
        changing = [part for part in self.parts if part.changes_in_update]
        self._keep(self._take(END, changing if self.has_loader else self.parts))

    def _review(self) -> None:
        """Work that is too slow for every step."""
        for part in self.parts:
            part.review()
        self.marks.review()
        if self.update:
            self.check_optimizers()
            self.holders = self.holders or replicas.holders(self.weights)
            writer.compare(self)
        if self.update and "outlook" not in page.notes:
            page.note(outlook=writer.outlook(self))
        self.marks.journal.put_json(journal.FACTS, self.facts)

    def check_optimizers(self) -> None:
        for part in self.optimizers.values():
            if not part.is_as_given():
                raise Refusal(f"`{part.name}` trains other weights than it did when `resume` was called")

    def doubts(self) -> list[str]:
        return [doubt for part in self.parts for doubt in part.doubts()]


def _nothing() -> None:
    pass


def _refuse(reason: str) -> None:
    raise Refusal(reason)
