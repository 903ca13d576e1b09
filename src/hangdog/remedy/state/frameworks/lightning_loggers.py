"""Has Lightning's loggers go on in the version that an earlier attempt began, and log no line twice."""

from __future__ import annotations

import csv
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from ....probe import hooks
from .base import around
from .log_lines import LogLines, library_of

_patched: set[type] = set()
_counted: tuple[list[Any], LogLines, Callable[[], int]] | None = None  # the loggers, their lines and the step


def _is_a(thing: Any, name: str) -> bool:
    """Return whether `thing` is of the named class, under either of the two names of Lightning's package."""
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def versions_of(trainer: Any) -> list[Any]:
    """Return the class and the version of each logger. Only rank 0 has made their folders or runs."""
    return [[type(each).__name__, each.version] for each in trainer.loggers] if trainer.is_global_zero else []


def continue_versions(trainer: Any, versions: list[Any]) -> None:
    """Give the loggers the versions that they had, before they make a folder or a run and checkpoints follow them."""
    for logger, (kind, version) in zip(trainer.loggers, versions):
        if type(logger).__name__ != kind:
            continue
        if _is_a(logger, "TensorBoardLogger"):
            logger._version, logger._experiment = version, None
            logger._default_hp_metric = False  # It would be logged again.
        elif _is_a(logger, "CSVLogger"):
            logger._version = version
            _append_to_csv(logger)
        elif _is_a(logger, "WandbLogger") and logger._experiment is None:
            logger._id = logger._wandb_init["id"] = version
        elif _is_a(logger, "MLFlowLogger") and not logger._initialized:
            logger._run_id = version
    for callback in getattr(trainer, "callbacks", ()) if versions else ():  # Fabric has none.
        if _is_a(callback, "SaveConfigCallback"):
            callback.already_saved = True  # It raises if it finds its file.


def _append_to_csv(logger: Any) -> None:
    """Give a CSVLogger a writer that appends. A writer deletes the file in the folder that it is made for."""
    stock = next(kind for kind in type(logger).__mro__ if kind.__name__ == "CSVLogger")
    module = vars(sys.modules[stock.__module__])
    with tempfile.TemporaryDirectory() as empty:
        writer = (module.get("ExperimentWriter") or module["_ExperimentWriter"])(log_dir=empty)
    writer._fs, writer.log_dir = logger._fs, logger.log_dir
    writer.metrics_file_path = os.path.join(logger.log_dir, writer.NAME_METRICS_FILE)
    writer._fs.makedirs(writer.log_dir, exist_ok=True)
    if writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
    logger._experiment = writer


def count_lines(loggers: list[Any], lines: LogLines, step: Callable[[], int]) -> None:
    """Pass what these loggers log through `lines`, which leaves out repeats. Other loggers are let go of."""
    global _counted
    _counted = (loggers, lines, step) if loggers else None
    for kind in filter(None, {library_of(each, "log_metrics") for each in loggers} - _patched):
        _patched.add(kind)
        around(kind, "log_metrics", functools.partial(_log_metrics, kind))


def _log_metrics(kind: type, stock: Callable[..., Any], logger: Any, *args: Any, **kwargs: Any) -> None:
    if not (_counted and logger in _counted[0] and library_of(logger, "log_metrics") is kind):
        stock(logger, *args, **kwargs)
    elif not _counted[1].is_repeated(_counted[2]()):
        stock(logger, *args, **kwargs)
        if _is_a(logger, "CSVLogger"):
            logger.save()  # It would hold the line back, and a kill lose it.
        hooks.quietly(_counted[1].note_logged)
