"""Leads a new attempt from its call of `resume` to the saved mark, and through a step that it has to repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ....probe import hooks
from ..components import generators, iterators, values
from ..components.data_position import DataPosition
from ..components.restorer import Restorer
from ..load.resumption import Resumption
from ..tracking import frames, resumes
from . import job_logs, loop_heads, tensorboard
from .marks import ANY_FETCH, FETCH, HEAD, Marks
from .variables import JobVariables, Key, LoopUnderWay, Stack

LOOP, AT_SAVE = "_loop", "_variables"  # their keys in a capture, and among the shards
KEEP_PLAIN = (
    "Keep it as plain data or tensors, or make it before the call of hangdog.resume(). "
    "To go on without it, add --allow-inexact."
)


def batches_served(loaders: list[DataPosition]) -> dict[str, int]:
    return {each.name: opened.position["served"] for each in loaders if (opened := each.current())}


class WayBack:
    """Follows the job's own code to the saved mark, and restores there what the job's frames held."""

    def __init__(
        self, resumption: Resumption, variables: JobVariables, marks: Marks, loaders: list[DataPosition]
    ) -> None:
        self._resumption, self._variables, self._marks, self._loaders = resumption, variables, marks, loaders
        self._saved = saved = resumption.saved
        self._start: Any = saved.captured(saved.own["start"]).get(LOOP)
        self._end = saved.captured(saved.manifest["end"]).get(LOOP) if resumption.awaits_update else None
        self._at_save: dict[str, Any] = {}
        start = self._start or {"mark": (ANY_FETCH if marks.feeder else "", None, None), "loops": [], "logs": {}}
        kind, self._step_loop, feeder = start["mark"]
        self._kind = kind if saved.own["start"].startswith("begin") else ""
        self._feeder = next((each for each in loaders if each.name == feeder), marks.feeder)
        self._loops: list[Key] = start["loops"]
        self._entered: set[Key] = set()
        self.may_train = False  # Within the saved turn of an outer loop, other updates may come before the mark.
        self._left_alone: frozenset[str] = frozenset()  # the targets of loops that count from where the job goes on
        self._moved: dict[int, int] = {}
        self._starts_generator = self._is_arriving = False
        self._begin: Callable[[], None] = lambda: None
        self.has_arrived, self.is_over = not self._kind, not (self._kind or resumption.awaits_update)
        job_logs.expect((self._end or start)["logs"])

    def set_out(self, weights: list[Any], begin: Callable[[], None]) -> None:
        """Begin to follow the job. `begin` is called if the mark is the head of a loop."""
        self._at_save = self._saved.value(AT_SAVE, weights) if self._saved.has(AT_SAVE) else {}
        self._begin = begin
        if not self._start:
            resumes.tell("the state is of an earlier release, which did not save the loop's variables")
        elif self._kind not in (FETCH, HEAD):
            resumes.tell("the places of the job's loops were not saved, since they could not be followed")
        else:
            for each in self._loaders:
                each.is_awaited = True
            running = [frame for frame, _ in frames.of_job()]
            if not loop_heads.watch(frozenset(function for function, _ in self._loops), running, self._at_head):
                resumes.stop("a debugger or a coverage tool keeps hangdog from following the job to the saved step")

    def give_up(self) -> None:
        self.has_arrived = self.is_over = True
        self.may_train = False
        loop_heads.stop()
        job_logs.expect({})
        for each in self._loaders:
            each.is_awaited = False

    def result(self) -> Any:
        """Return the saved value of the variable that takes the result of `resume`, if the loop counts in it."""
        own = self._start["variables"].get(self._variables.caller, {}) if self._start and self._kind else {}
        loops = (loop for frame, _ in frames.of_job()[-1:] for loop in frames.loops_of(frame.f_code))
        counted = self._variables.results & {name for loop in loops for name in loop.assigned - loop.targets}
        return next((own[name] for name in sorted(counted) if name in own), None)

    # On the way.

    def lead_of(self, position: DataPosition, leads: dict[str, int]) -> int | None:
        """Return how many batches the job will fetch before the mark, or None if it is only looking at the data."""
        if self._kind == FETCH and position is self._feeder:
            return leads.get(FETCH, 0) if leads.get(FETCH) or self.is_at_fetch(position) else None
        return leads.get(HEAD, 0) + 1 if self._starts_generator else max(leads.get(HEAD, 0), 1)

    def is_at_fetch(self, position: DataPosition) -> bool:
        """Return whether this loader is about to make a fetch from where the saved mark's was made."""
        if self.has_arrived or self._is_arriving or position is not self._feeder or self._kind == HEAD:
            return False
        stack = frames.of_job()
        header, keys = self._variables.fetching(stack), [each.key for each in self._variables.loops(stack)]
        depth = keys.index(header.key) + 1 if header and header.key == self._step_loop else 0
        return self._kind == ANY_FETCH or (depth > 0 and keys[:depth] == self._loops[:depth])

    def _at_head(self, loop: frames.Loop) -> None:
        stack = frames.of_job()
        loops = self._variables.loops(stack)
        loops = loops[: next((number for number, each in enumerate(loops, 1) if each.loop is loop), 0)]
        keys = [each.key for each in loops]
        if not loops or keys != self._loops[: len(keys)] or self._step_loop in keys[:-1]:
            return
        if keys[-1] == self._step_loop:
            loop_heads.stop()
            self._enter_step(loops[-1])
        elif keys[-1] in self._entered:
            self.may_train = False
        else:
            self._entered.add(keys[-1])
            self.may_train = True
            job_logs.is_repeating = True
            with self._restoring(stack) as restorer:
                self._set_loops(loops[-1:], len(loops) - 1, restorer)
                but = self._left_alone | loop.counted_first
                self._variables.restore_scalars(stack, self._start["variables"], restorer, but)

    def _enter_step(self, entered: LoopUnderWay) -> None:
        if self._kind == HEAD:
            self.arrive()
            self._begin()
            return
        self.check_arrival()
        # A counter may have given its item before it was set, as the `range` does in `zip(range(n), loader)`.
        held = self._variables.of(entered.frame)
        stale = (name for name in entered.loop.targets if type(held.get(name)) is int and held[name] in self._moved)
        frames.assign(entered.frame, {name: self._moved[held[name]] for name in stale})

    def _set_loops(self, loops: list[LoopUnderWay], first: int, restorer: Restorer) -> None:
        for each, place in zip(loops, self._start["places"][first:]):
            restorer.name, restorer.counts_anew, restorer.moved = each.loop.statement, False, {}
            restorer.in_place(place, frames.iterator_at(each.frame, each.place))
            if restorer.counts_anew and place[0] == "range":
                self._left_alone |= each.loop.targets
            if each.key == self._step_loop:
                self._moved = restorer.moved

    @contextlib.contextmanager
    def _restoring(self, stack: Stack) -> Iterator[Restorer]:
        """Give a restorer, and then report what it could not do."""
        restorer = self._variables.restorer(stack, self._at_save.get("large"))
        restorer.loaders, restorer.start = {each.name: each.loader for each in self._loaders}, self._start_generator
        try:
            yield restorer
        except Exception as error:
            hooks.count_failure("restorer", type(error).__name__)
            restorer.lost.append(restorer.name)
        resumes.tell(*restorer.doubts)
        resumes.stop(*(f"`{name}` could not be restored" for name in restorer.lost), advice=KEEP_PLAIN)

    def _start_generator(self, generator: Any) -> None:
        self._starts_generator = True
        next(generator, None)
        self._starts_generator = False

    # At the mark.

    def arrive(self) -> None:
        """Restore all that was saved, now that the job is at the mark."""
        stack, self._is_arriving, self.may_train = frames.of_job(), True, False
        if self._start:
            if self._start.get("has_gradients") and not self._end:
                resumes.tell("gradients that were computed between the last update and the next batch were not saved")
            with self._restoring(stack) as restorer:
                if self._kind != ANY_FETCH:
                    self._check_loops(stack, self._loops)
                    self._set_loops(self._variables.loops(stack), 0, restorer)
                self._restore(stack, self._start, restorer)
                if self._end:  # The variables are restored once more, at the update.
                    restorer.lost, restorer.doubts = [], [d for d in restorer.doubts if iterators.ELSEWHERE in d]
        self._resumption.arrive(reloads=True)
        for each in self._loaders:
            each.settle()
        generators.restore(self._saved.captured(self._saved.own["start"])[generators.KEY])
        self._marks.take_up(self._kind, self._step_loop, self._feeder)
        self.has_arrived = job_logs.is_repeating = True
        if not self._resumption.awaits_update:
            self._finish()

    def _restore(self, stack: Stack, captured: dict[str, Any], restorer: Restorer) -> None:
        self._variables.restore(stack, captured["variables"], self._at_save.get("late", {}), restorer, self._left_alone)

    def _check_loops(self, stack: Stack, saved: list[Key]) -> None:
        if [each.key for each in self._variables.loops(stack)] != saved:
            resumes.stop("the job has come to the saved step in other loops than before")

    def check_arrival(self) -> None:
        """End the job if it trains although it has not come to the saved mark."""
        if not self.has_arrived:
            where = f", in {self._step_loop[0]}" if self._step_loop else ""
            resumes.stop(f"the job trains before it has come back to the saved step{where}")
            self.give_up()

    def finish_repeating(self) -> list[Callable[[], object]]:
        """Restore the variables as the repeated update had left them. Return what is to be done after that step."""
        stack, afterwards = frames.of_job(), []
        if self._end and not self._saved.has_own(self._saved.manifest["end"]):
            now = self._variables.capture(stack)
            for key, trees in self._end["variables"].items():
                lost = values.unlike(now.get(key, {}), trees)
                resumes.tell(*(f"`{name}` may differ, as its rank was killed within the step" for name in lost))
        elif self._end:
            if self._kind:
                self._check_loops(stack, self._end["loops"])
            name, served = self._feeder and self._feeder.name, batches_served(self._loaders)
            if self._kind == FETCH and self._end["served"].get(name) != served.get(name or ""):
                resumes.stop("the repeated step has taken other batches than before, as when a scaler skips an update")
            with self._restoring(stack) as restorer:
                restorer.is_repeated_step, afterwards = True, restorer.afterwards
                self._restore(stack, self._end, restorer)
        self._finish()
        return afterwards

    def _finish(self) -> None:
        self.is_over = True
        hooks.quietly(job_logs.arrive)
        count = (self._end or self._start or {}).get(tensorboard.KEY, 0)
        is_last = self._saved.has_lived and not self._saved.is_snapshot
        tensorboard.go_on_from(count, self._at_save.get(tensorboard.KEY, 0) if is_last else None)
