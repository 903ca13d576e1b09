"""Keeps work that a hand-written loop does again out of TensorBoard, whose files are never rewritten.

Each capture has how many summaries the job had written, and a save has how many it wrote in the end. A new attempt
leaves out as many as lie between the two. After a kill that number is lost, and the user is told.
"""

from __future__ import annotations

import weakref
from typing import Any

from ....probe import hooks
from ..tracking import resumes
from . import job_logs

KEY = "summaries"  # in a capture, and among the values that only a save has

written = 0
writers: weakref.WeakSet[Any] = weakref.WeakSet()
_written_before: int | None = 0  # by the last attempt; None if that is unknown


def install() -> None:
    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        hooks.after_import(module, _patch)


def _patch(module: Any) -> None:
    stock = module.FileWriter.add_summary

    def add_summary(writer: Any, *args: Any, **kwargs: Any) -> None:
        try:
            if hooks.quietly(_is_due, writer) is not False:
                stock(writer, *args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(module.FileWriter, "add_summary", add_summary)


def _is_due(writer: Any) -> bool:
    global written, _written_before
    if job_logs.is_repeating:
        return False
    writers.add(writer)
    written += 1
    if _written_before is None:
        _written_before = 0
        resumes.tell("TensorBoard may have lines of work that was done again, which cannot be taken back")
    return written > _written_before


def go_on_from(count: int, in_the_end: int | None) -> None:
    """Count on from a capture, and leave out the summaries up to the last that an earlier attempt has written."""
    global written, _written_before
    written, _written_before = count, in_the_end


def reached() -> int:
    """Return how many summaries this attempt or an earlier one has written."""
    return max(written, _written_before or 0)
