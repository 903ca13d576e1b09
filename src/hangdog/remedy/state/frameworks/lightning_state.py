"""Saves what Lightning's fit loop keeps: its position in the data, its counters, and the epoch's metrics so far."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..components import generators, passes
from ..components.kinds import Component
from ..errors import CannotResume
from ..tensors import packing
from ..tracking import resumes

_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_RESULT = ("has_reset", "_update_count", "_forward_cache", "value", "cumulated_batch_size")


def loops_in(loop: Any) -> Iterator[Any]:
    yield loop
    for inner in list(vars(loop).values()):
        if hasattr(type(inner), "restarting"):
            yield from loops_in(inner)


class FitData(Component):
    """Saves the position of Lightning's fit loop in its training loaders."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("data")
        self._trainer = trainer
        self.position: dict[str, Any] = {}
        self.resumed: dict[str, Any] | None = None
        self.checksums: dict[tuple[int, int], int] = {}  # of the latest batches, by epoch and number
        self._expected: dict[tuple[int, int], int] = {}  # the last attempt's
        self._skipped = 0  # batches that the loop counts and this pass never gave, as after its own checkpoint

    @property
    def fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def caveats(self) -> list[str]:
        return [caveat for loader in self.loaders for caveat in passes.caveats_of(loader)]

    def begin_pass(self) -> None:
        self.position = {"order": passes.order_of(self.loaders), "first": None, "served": 0}

    def before_fetch(self, counted: int) -> None:
        if not self.position["first"]:
            self.position["first"], self._skipped = packing.pack(generators.capture())[0], counted
            self.position["outline"] = [passes.signature_of(loader) for loader in self.loaders]
        self.position.update(served=counted - self._skipped, counted=counted)

    def capture(self) -> Any:
        return self.position

    def restore(self, captured: Any) -> None:
        self.resumed = captured

    def check(self, batch: Any) -> None:
        """Note a batch that has been fetched, and tell if the last attempt had another in its place."""
        if "counted" in self.position:
            place = (self._trainer.current_epoch, self.position["counted"])
            self.checksums[place] = checksum = passes.checksum_of(batch)
            if self._expected.pop(place, checksum) != checksum:
                resumes.tell("the loader gives other data than it did, so samples may repeat or be left out")
            if len(self.checksums) > self._trainer.accumulate_grad_batches:
                del self.checksums[next(iter(self.checksums))]

    def catch_up(self, checksums: dict[tuple[int, int], int]) -> None:
        """Read the saved epoch again up to the saved batch. `checksums` are of the last attempt's last batches."""
        assert self.resumed
        position, self.resumed, loaders, fetcher = self.resumed, None, self.loaders, self.fetcher
        if (signature := [passes.signature_of(loader) for loader in loaders]) != position["outline"]:
            raise CannotResume(f"the data was {position['outline']} and is now {signature}")
        passes.restore_order(loaders, position["order"])
        iter(fetcher)
        generators.restore(packing.unpack(position["first"]))
        may_skip = len(loaders) == 1 and passes.is_indexed(loaders[0]) and not hasattr(loaders[0], "state_dict")

        def count(batches: int) -> None:
            fetcher.fetched += batches

        passes.replay(fetcher, position["served"], may_skip, count)
        self.position, self._skipped = position, position["counted"] - position["served"]
        self._expected = checksums
        count(self._skipped)


class FitProgress(Component):
    """Saves the epoch, batch and step counters of Lightning's loops."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("_progress")
        self._trainer = trainer
        held = [each for loop in loops_in(trainer.fit_loop) for each in vars(loop).values()]
        self._counts = [count for each in held for count in _counts(each)]

    def signature(self) -> dict[str, str]:
        return {"accumulate_grad_batches": str(self._trainer.accumulate_grad_batches), "counts": str(len(self._counts))}

    def capture(self) -> Any:
        counts = [{key: value for key, value in vars(each).items() if isinstance(value, int)} for each in self._counts]
        return counts, self._trainer.fit_loop.epoch_loop._batches_that_stepped

    def restore(self, captured: Any) -> None:
        counts, self._trainer.fit_loop.epoch_loop._batches_that_stepped = captured
        for each, values in zip(self._counts, counts):
            vars(each).update(values)


def _counts(thing: Any) -> Iterator[Any]:
    """Yield Lightning's progress trackers within this object. Their `state_dict` is too slow for every step."""
    if any(kind.__name__ == "_BaseProgress" for kind in type(thing).__mro__):
        yield thing
        for inner in vars(thing).values():
            yield from _counts(inner)


class RunningMetrics(Component):
    """Saves what `self.log` has gathered in this epoch, and the values that callbacks and schedulers monitor.

    It is also captured as an update ends, so a step that runs again ends with the values that it had.
    """

    changes_in_update = True

    def __init__(self, trainer: Any) -> None:
        super().__init__("_metrics")
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self.output: Any = None  # what `training_step` gave last, whose loss goes on to `on_train_batch_end`

    def caveats(self) -> list[str]:
        grouped = [each.meta.name for each in self._results.values() if each.meta.sync.group is not None]
        return [f"the running value of `{name}` begins again, as it has a process group" for name in grouped]

    def review(self) -> None:
        for result in self.capture()["results"].values():
            self._rebuilt(*result)  # A release that cannot take them back is found out before a state is needed.

    def capture(self) -> Any:
        results = {key: _fields_of(each) for key, each in self._results.items() if each.meta.sync.group is None}
        connector = [getattr(self._trainer._logger_connector, name) for name in _CONNECTOR]
        loss = self.output and self.output.loss
        return {"results": results, "connector": connector, "loss": loss, "stop": self._trainer.should_stop}

    def restore(self, captured: Any) -> None:
        self._results.clear()
        self._results.update({key: self._rebuilt(*result) for key, result in captured["results"].items()})
        vars(self._trainer._logger_connector).update(zip(_CONNECTOR, captured["connector"]))
        self._trainer.should_stop = captured["stop"]
        if self.output:
            self.output.loss = captured["loss"]

    def _rebuilt(self, settings: dict[str, Any], sync: dict[str, Any], values: dict[str, Any]) -> Any:
        module = sys.modules[type(self._results).__module__]
        meta = module._Metadata(**{**settings, "reduce_fx": getattr(torch, settings["reduce_fx"])})
        meta.sync = module._Sync(fn=self._trainer.strategy.reduce, **sync)
        result = module._ResultMetric(meta, "value" in values).to(self._trainer.strategy.root_device)
        vars(result).update(values)
        if not result.is_tensor:
            result.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return result


def _fields_of(result: Any) -> tuple[dict[str, Any], ...]:
    """Return as plain data the settings and the values of one name given to `self.log`."""
    meta, held = result.meta, vars(result)
    settings = {**vars(meta), "reduce_fx": meta.reduce_fx.__name__, "_sync": None}
    values = {key: held[key] for key in _RESULT if key in held and (result.is_tensor or key != "value")}
    return settings, {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}, values
