"""Finds the sample that is to blame when the workers keep failing, and decides when to stop trying.

A worker has several batches in hand, so one failure names no sample. A batch that is owed at two failures is fetched in
isolation: with nothing else in flight, a new worker first shows that it has started, then fetches each sample alone,
then the whole batch. Whatever fails twice there is the cause.
"""

from __future__ import annotations

import reprlib
from collections import Counter, deque
from typing import Any, NamedTuple

SUSPECT_AT = 2
CONFIRMED_AT = 2
MOST_IDLE_FAILURES = 5  # in a row, of workers that had nothing to fetch yet


class Trial(NamedTuple):
    """One sample or batch that a DataLoader worker is to fetch alone, to test whether it makes the worker fail."""

    worker: int
    batch: int
    indices: Any
    whole: bool  # its result is the batch itself, and is delivered


class Trials:
    """Counts failures by batch, and queues the isolated fetches that show which sample breaks its worker."""

    def __init__(self) -> None:
        self.pending: deque[Trial] = deque()
        self.has_started = False  # the first trial's worker has shown that it is up
        self._batch_failures: Counter[int] = Counter()
        self._failures = 0  # of the first trial
        self._idle_failures = 0

    def verdict(self, failed: list[int], owed: dict[int, tuple[int, Any]], batched: bool) -> str | None:
        """Return why to stop replacing the `failed` workers, such as a sample that breaks one every time, or None."""
        if self._were_idle(failed, owed):
            tries = self._idle_failures + 1
            return f"{tries} new workers in a row failed before fetching" if tries >= MOST_IDLE_FAILURES else None
        if not self.pending or self._failures + 1 < CONFIRMED_AT:
            return None
        trial = self.pending[0]
        if trial.whole and batched:
            culprit = f"the batch of the samples {_show(trial.indices)}, though none of them alone,"
        else:
            culprit = f"the sample at index {_show(trial.indices[0] if batched else trial.indices)}"
        return f"{culprit} breaks its worker every time ({SUSPECT_AT + CONFIRMED_AT} tries)"

    def blame(self, failed: list[int], owed: dict[int, tuple[int, Any]], batched: bool) -> None:
        """Count a failure against these workers' unfinished batches, and queue repeat offenders to be fetched alone."""
        if self._were_idle(failed, owed):
            self._idle_failures += 1
        elif self.pending:
            self._failures += 1
        else:
            for batch, (worker, indices) in owed.items():
                if worker in failed:
                    self._batch_failures[batch] += 1
                if self._batch_failures[batch] >= SUSPECT_AT:
                    alone = _singly(indices) if batched else []
                    self.pending += [Trial(worker, batch, sample, whole=False) for sample in alone]
                    self.pending.append(Trial(worker, batch, indices, whole=True))
        self.has_started = False

    def passed(self) -> None:
        done = self.pending.popleft()
        self._failures = self._idle_failures = 0
        self.has_started = bool(self.pending) and self.pending[0].worker == done.worker

    def delivered(self, batch: int) -> None:
        self._batch_failures.pop(batch, None)
        self._idle_failures = 0

    def _were_idle(self, failed: list[int], owed: dict[int, tuple[int, Any]]) -> bool:
        if self.pending:
            return not self.has_started or self.pending[0].worker not in failed
        return not any(worker in failed for worker, _ in owed.values())


def _singly(indices: Any) -> list[Any]:
    """Return each index as a slice of one, so that the dataset gets the type that the batch sampler chose."""
    try:
        return [indices[at : at + 1] for at in range(len(indices))]
    except (TypeError, KeyError):
        return []


def _show(index: Any) -> str:
    brief = reprlib.Repr()
    brief.maxlist = brief.maxtuple = 64
    brief.maxstring = 200
    return brief.repr(index.tolist() if hasattr(index, "tolist") else index)
