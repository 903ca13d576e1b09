"""Decides where the steps of a hand-written loop begin.

That is at the fetch of a batch, if the innermost loop around the update goes over a loader, and else at the head of
that loop's body.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

import torch

from ..components.data_position import DataPosition
from ..tracking import frames
from . import loop_heads
from .variables import JobVariables, Key, LoopUnderWay, Stack

MOST_AHEAD = 64  # batches
FETCH, HEAD, ANY_FETCH = "fetch", "head", "any fetch"  # The last is for a loop that cannot be followed.


class Marks:
    """Knows the kind and the place of the next mark, and how many batches the job holds there."""

    def __init__(self, variables: JobVariables, given: DataPosition | None, begin: Callable[[], None]) -> None:
        """`given` is the loader that was handed over. `begin` is called at each mark of the kind HEAD."""
        self._variables, self._given, self._begin = variables, given, begin
        self.kind = ""  # There is none before the first update.
        self.loop: Key | None = None
        self.feeder = given  # the loader whose fetch is the mark
        self._fed: dict[Key, DataPosition] = {}  # by each loop's header
        self._fetched_at: object = None  # the stacks at the last mark and the last update, to spare a look at the next
        self._updated_at: object = None
        self._has_fetched = False  # from the given loader, while the head of the loop was awaited
        self._over_optimizers: dict[Key, bool] = {}
        self._first_fetches: dict[DataPosition, list[list[Key]]] = {}  # the loops around those of its first pass

    def take_up(self, kind: str, loop: Key | None, feeder: DataPosition | None) -> None:
        """Go on with the mark of the last attempt."""
        self.kind, self.loop, self.feeder = kind, loop, feeder
        if kind == FETCH and loop and feeder:
            self._fed[loop] = feeder

    def is_fetch_of(self, position: DataPosition, stack: Stack) -> bool:
        """Return whether the fetch that this loader is about to make is a mark, given that one is due."""
        if self.kind == ANY_FETCH:
            return position is self.feeder
        if self.kind == FETCH and position is self.feeder and frames.key_of(stack) == self._fetched_at:
            return True
        self._has_fetched = self._has_fetched or (self.kind == HEAD and position is self._given)
        header = self._variables.fetching(stack)
        if header and (position is self._given or self._fed.get(header.key) is not self._given or not self._given):
            self._fed[header.key] = position
        if not self.kind:
            self._note_first_fetch(position, stack)
        is_mark = self.kind == FETCH and position is self.feeder and bool(header and header.key == self.loop)
        self._fetched_at = frames.key_of(stack) if is_mark else None
        return is_mark

    def _note_first_fetch(self, position: DataPosition, stack: Stack) -> None:
        """Count the batches that the job fetches before it enters its loop, as a wrapper that prefetches does."""
        opened = position.current()
        earlier = self._first_fetches.get(position, []) if opened and opened.position["served"] else []
        self._first_fetches[position] = [*earlier, self._entered(stack)][:MOST_AHEAD]
        if opened and (header := self._variables.fetching(stack)) and not any(header.key in each for each in earlier):

            def entered(loop: frames.Loop) -> None:
                if loop is header.loop:
                    loop_heads.stop()
                    position.leads = {FETCH: opened.position["served"] - 1}

            loop_heads.watch(frozenset(header.key[:1]), [header.frame], entered)

    def _entered(self, stack: Stack) -> list[Key]:
        """Return the loops under way, but for a `while` that is only testing its condition, which may fetch a batch."""
        testing = {
            id(loop) for _, site in stack for loop, _ in site.loops if loop.header is None and site.index < loop.head
        }
        return [each.key for each in self._variables.loops(stack) if id(each.loop) not in testing]

    def choose(self, stack: Stack) -> None:
        """Decide where the next step begins, from the loops around the update that is ending."""
        key = frames.key_of(stack)
        if self.kind == FETCH and key == self._updated_at and self.feeder and not self.feeder.is_repeating:
            return
        if self._has_fetched and key == self._updated_at:  # The loop over the batches is in a library's code.
            self.kind, self.feeder = ANY_FETCH, self._given
            loop_heads.stop()
            return
        self._updated_at, self._fetched_at, self._has_fetched = key, None, False
        loops = self._variables.loops(stack)
        while loops and loops[-1].key not in self._fed and self._is_over_optimizers(loops[-1], stack[-1][0]):
            loops.pop()
        self.loop = loops[-1].key if loops else None
        feeder = self._fed.get(self.loop) if self.loop else None
        while self._first_fetches:
            position, fetches = self._first_fetches.popitem()
            ahead = next((number for number, keys in enumerate(fetches) if self.loop in keys), len(fetches))
            position.leads = {**position.leads, HEAD: ahead}
        if feeder and not feeder.is_repeating:
            self.kind, self.feeder = FETCH, feeder
            loop_heads.stop()
        elif loops and self._await_head(loops[-1].loop, loops[-1].frame):
            self.kind = HEAD
        else:
            self.kind, self.feeder = ANY_FETCH if self._given else "", self._given

    def _is_over_optimizers(self, each: LoopUnderWay, innermost: FrameType) -> bool:
        """Return whether a loop only goes over the optimizers, whose gradients have been computed before it."""
        if each.key not in self._over_optimizers:
            targets = map(self._variables.of(each.frame).get, each.loop.targets)
            has_optimizer = any(isinstance(value, torch.optim.Optimizer) for value in targets)
            self._over_optimizers[each.key] = has_optimizer or (each.loop.only_updates and each.frame is innermost)
        return self._over_optimizers[each.key]

    def _await_head(self, awaited: frames.Loop, frame: FrameType) -> bool:
        def entered(loop: frames.Loop) -> None:
            if loop is awaited:
                loop_heads.stop()
                self._has_fetched = False
                self._begin()

        return loop_heads.watch(frozenset([frames.function_of(frame.f_code)]), [frame], entered)
