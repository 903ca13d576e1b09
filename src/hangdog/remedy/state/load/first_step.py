"""Checks, before a training's first update, that it has not begun again from step 0 although it had got further."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import torch

from ....probe import hooks
from ...notices import say
from ..store import records, states
from ..tensors import samples
from ..tracking import description, identity, job_checkpoints, resumes, starting_step, steps
from . import recognition

# These can put weights into a model in ways that no hook of ours sees.
_OTHER_READERS = ("safetensors", "torch.distributed.checkpoint")
_ADVICE = (
    "To go on, call hangdog.resume() before the loop, or load HANGDOG_RESUME_FROM or your own checkpoint. "
    "To begin afresh, run `hangdog run --allow-inexact ...`, or give another --dir."
)

_first_weights: list[Any] = []  # samples, from before the training's first update in this process


def install() -> None:
    description.install()
    os.register_at_fork(after_in_child=recognition.forget)
    steps.before_first_update.append(_check)
    job_checkpoints.listeners.append(_note_checkpoint)
    hooks.observe(torch.serialization, "save", _before_saving)
    torch.save = torch.serialization.save  # pickle finds a function by its module's name for it


def _note_checkpoint(step: int) -> None:
    """Put the job's first checkpoint on record, with its first weights. It has just waited for the device anyway."""
    if recognition.latest and not (record := recognition.latest.record).checkpoint:
        recognition.put_on_record(checkpoint=step, weights=record.weights or starting_step.digests(_first_weights))


def _before_saving(content: Any = None, target: Any = None, *_: object) -> None:
    """Make the check early if a job that is known to hand over nothing is about to replace its weights on disk."""
    if recognition.latest or starting_step.has_read_weights or not (run := records.this_run()):
        return
    if isinstance(target, (str, os.PathLike)) and os.path.exists(target):
        known = records.read_all(Path(run.root))
        for optimizer in list(steps.records)[:1] if known and all(each.is_discovered for each in known) else ():
            if job_checkpoints.holds_weights(content, [samples.chosen(optimizer)]):
                _check(optimizer)


def _check(optimizer: Any) -> None:
    if not records.this_run() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    if not recognition.latest:
        recognition.of_discovered(identity.of_discovered().token, [optimizer], is_called=False)
    if not (known := recognition.latest) or known.record.has_stepped:
        return
    _first_weights[:] = samples.take(samples.chosen(optimizer))
    recognition.put_on_record(has_stepped=True)
    if not resumes.is_expected():
        return
    if starting_step.has_loaded_export(optimizer):
        resumes.begin(starting_step.find_origin(optimizer).step or 0)
        if not known.has_export:
            resumes.stop("HANGDOG_RESUME_FROM holds the state of another training", advice=resumes.AFRESH_OR_ON)
        resumes.tell(*starting_step.export_caveats)
    elif os.environ.get(states.VARIABLE) and (known.saved_step or (known.was_cut_short and known.record.checkpoint)):
        _check_own_start(optimizer, known)
    else:
        if known.has_trained and os.environ.get(states.VARIABLE) and starting_step.find_origin(optimizer).step == 0:
            say("this training begins again at step 0, since no state of it was saved", is_routine=True)
        return
    resumes.confirm()


def _check_own_start(optimizer: Any, known: recognition.Recognition) -> None:
    """End the job unless a training that has loaded no state of ours may have loaded a checkpoint of its own."""
    step, before = starting_step.find_origin(optimizer).step, known.record.weights
    same = [old for old, new in zip(before, starting_step.digests(_first_weights)) if old == new]
    is_as_before = not before or 2 * len(same) > len(before)  # With no checkpoint, it can only have read other weights.
    may_have_read = starting_step.has_read_weights or any(name in sys.modules for name in _OTHER_READERS)
    if step == 0 and (is_as_before or not may_have_read):
        resumes.expect([], [])
        resumes.begin(0)
        lost = f"step {known.saved_step} is saved" if known.saved_step else "it has written a checkpoint of its own"
        resumes.stop(f"the training would begin again from step 0, although {lost}", advice=_ADVICE)
    else:
        resumes.begin(step or 0)
        resumes.tell("the job goes on from what it has loaded itself, which hangdog cannot check")
