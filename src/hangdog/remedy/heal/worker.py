"""Runs in each DataLoader worker, and keeps its status file. It changes nothing until a worker has failed."""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import time
import zlib
from typing import Any, Callable

import torch
from torch.utils.data import _utils

from ...probe import hooks, stacks
from . import randomness
from .files import Version, WriteWatcher
from .memory import DatasetSurvey
from .worker_status import RecordedFetch, WorkerStatus

SURVEY_FRACTION = 1 / 500  # of a worker's time, beyond the surveys at fetches 1, 2, 4, 8 and so on
AGREES, DIFFERS = 40, 41  # the exit status of a worker that has repeated a recorded fetch

_watcher: _Watcher | None = None
_half_written: list[Version] = []


def install() -> None:
    for kind in (_utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher):
        hooks.observe(kind, "__init__", after=_attach)


def _attach(_: None, fetcher: Any, *_arguments: object) -> None:
    """Wrap a DataLoader worker's new fetcher to track each fetch, unless it is of a loader inside the dataset."""
    global _watcher
    callers = [frame.f_code for frame in stacks.walk(sys._getframe())[:2]]
    if all(code.co_name != "_worker_loop" for code in callers):
        return
    if _watcher is None or _watcher.worker_status.pid != os.getpid():
        by_index = _utils.worker._worker_loop.__code__ in callers and not hasattr(fetcher, "dataset_iter")
        _watcher = _Watcher(fetcher.dataset, fetcher.collate_fn, by_index)
    fetcher.fetch = _watcher.watching(fetcher.fetch)


class _Watcher:
    """Wraps a DataLoader worker's fetches, to tell its parent when it is busy and whether its dataset keeps state."""

    def __init__(self, dataset: Any, collate: Any, by_index: bool) -> None:
        """Start tracking this worker. With `by_index`, as for a map-style dataset, also fingerprint the dataset."""
        self._roots, self._by_index = (dataset, collate), by_index
        survey = hooks.quietly(DatasetSurvey, *self._roots) if by_index else None
        self._generators = survey.generators if survey else []
        self._fingerprint = survey and survey.fingerprint
        self._fetches, self._next_survey = 0, 0.0
        self.worker_status = WorkerStatus()
        self._writes = WriteWatcher(self.worker_status, _half_written)

    def watching(self, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def fetch(indices: Any) -> Any:
            self.worker_status.begin_fetch()
            self._fetches += 1
            began = time.monotonic()
            due = self._by_index and (not self._fetches & (self._fetches - 1) or began > self._next_survey)
            before = due and hooks.quietly(self._before, indices)
            try:
                batch = stock(indices)
                if due:
                    hooks.quietly(self._survey, before, batch, began)
            except BaseException as error:
                hooks.hide_frame(error)
                raise
            finally:
                cut = hooks.quietly(self._writes.end_fetch)
                self.worker_status.end_fetch()
            if cut:
                raise RuntimeError(f"hangdog cannot heal this DataLoader: a lost worker left {cut} half written.")
            return batch

        return fetch

    def _before(self, indices: Any) -> tuple[Any, list[Any]]:
        return list(indices) if type(indices) is list else indices, randomness.states(self._generators)

    def _survey(self, before: tuple[Any, list[Any]] | None, batch: Any, began: float) -> None:
        """Save this batch's indices, random states and checksum, if the dataset may have changed inside the worker."""
        fetched = time.monotonic()
        survey = hooks.quietly(DatasetSurvey, *self._roots) if self._fingerprint is not None else None
        if not survey or survey.fingerprint != self._fingerprint:
            self._fingerprint = None
            indices, states = before or (None, [])
            self.worker_status.record_fetch(
                RecordedFetch(indices, states, before and hooks.attempt(digest, batch), fetched - began)
            )
        self._next_survey = fetched + (time.monotonic() - fetched + 0.001) / SURVEY_FRACTION


class _Digester(pickle.Pickler):
    """Pickles into a checksum, with tensors by value and without regard to which objects are the same one."""

    def __init__(self, most: int | None) -> None:
        self.sum, self._most = 0, most
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self.fast = True

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.sum)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        dense = value.detach().cpu().to_dense().reshape(-1)
        dense = dense[:: len(dense) // self._most + 1 if self._most else 1].contiguous()
        contents = (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())
        return str, (f"{dense.dtype} {value.shape} {zlib.crc32(contents)}",)


def digest(batch: Any, most: int | None = None) -> int:
    """Return a checksum of a batch. With `most`, use only about so many evenly spaced elements of each tensor."""
    digester = _Digester(most)
    digester.dump(batch)
    return digester.sum


class ReplacementInit:
    """Serves as the `worker_init_fn` of a new worker: it runs the job's own, which may fix seeds, and then reseeds."""

    def __init__(self, iterator: Any, salt: int, half_written: list[Version]) -> None:
        self._init, self._collate = iterator._worker_init_fn, iterator._collate_fn
        self._salt, self._half_written = salt, half_written

    def __call__(self, worker: int) -> None:
        _half_written[:] = self._half_written
        if self._init is not None:
            self._init(worker)
        survey = hooks.quietly(DatasetSurvey, _utils.worker.get_worker_info().dataset, self._collate)
        randomness.reseed(survey.generators if survey else [], hash((self._salt, worker)))


class RefetchInit:
    """A `worker_init_fn` that fetches a recorded batch again, and exits with a code that says if it was the same.

    It fetches twice, since a worker's very first fetch comes out the same even from a stream.
    """

    def __init__(self, iterator: Any, recorded_fetches: list[RecordedFetch | None]) -> None:
        self._init, self._collate = iterator._worker_init_fn, iterator._collate_fn
        self._batched, self._recorded_fetches = iterator._auto_collation, recorded_fetches

    def __call__(self, worker: int) -> None:
        recorded_fetch, status = self._recorded_fetches[worker], 1
        try:
            status = AGREES if recorded_fetch is None or self._agrees(worker, recorded_fetch) else DIFFERS
        finally:
            os._exit(status)

    def _agrees(self, worker: int, recorded_fetch: RecordedFetch) -> bool:
        if self._init is not None:
            self._init(worker)
        dataset = _utils.worker.get_worker_info().dataset
        generators = DatasetSurvey(dataset, self._collate).generators
        fetcher = _utils.fetch._MapDatasetFetcher(dataset, self._batched, self._collate, False)
        for _ in range(2):
            randomness.restore(generators, recorded_fetch.random_states)
            if digest(fetcher.fetch(recorded_fetch.indices)) != recorded_fetch.digest:
                return False
        return True
