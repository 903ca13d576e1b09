"""Works out how many steps were finished before this process began, so that steps count from the start of training.

That a job has read a file does not mean that it goes on from it: it may read a rescued state and then load a checkpoint
of its own. So samples of each file's tensors are kept, and compared with the weights just before the first step.
On a GPU that waits for the device once, and only in a job that has read a checkpoint.
"""

from __future__ import annotations

import os
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....probe import hooks, lifecycle, page, progress, wire
from ..tensors import samples

STEP_KEYS = ("step", "global_step", "iteration", "iter_num")
FILES_KEPT, MOST_VALUES, DEEPEST = 8, 50_000, 4


class StartingStep(NamedTuple):
    """Says how many steps were finished before an optimizer's first step in this process, with any caveat."""

    step: int | None = 0  # None: it goes on from somewhere, and nothing says where
    caveat: str = ""


class _File(NamedTuple):
    key: str
    step: int
    rescued: bool
    from_this_run: bool
    digests: set[int]


_files: deque[_File] = deque(maxlen=FILES_KEPT)
_read_groups: deque[Any] = deque(maxlen=FILES_KEPT)  # the `param_groups` of optimizer states that came from a file
_counters: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # of those that were given a state
_origins: weakref.WeakKeyDictionary[Any, StartingStep] = weakref.WeakKeyDictionary()
_hook: Any = None
has_read_weights = False  # the job has read a file with torch, or has loaded a module's state dict
export_caveats: list[str] = []  # of the last file of `--rescue` that it has read


def install() -> None:
    hooks.observe(torch, "load", after=_file_read)
    hooks.observe(torch.optim.Optimizer, "load_state_dict", after=_state_loaded)
    hooks.observe(torch.nn.Module, "load_state_dict", _note_reading)
    hooks.after_import("torch._dynamo", _keep_from_compiler)


def origin(optimizer: Any) -> StartingStep:
    return _origins.get(optimizer, StartingStep())


def set_origin(optimizer: Any, step: int) -> None:
    _origins[optimizer] = StartingStep(step)
    page.note(resumed_at=max(0, step - page.counters[wire.STEPS]))


def nested_values(value: Any) -> Iterator[Any]:
    """Yield a value and all that is nested in its dicts, lists and tuples, within limits of depth and number."""
    return islice(_nested_values(value, DEEPEST), MOST_VALUES)


def _nested_values(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, (dict, list, tuple)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _nested_values(part, depth - 1)


def _note_reading(*_: object) -> None:
    global has_read_weights
    has_read_weights = True


def _file_read(document: Any, source: Any = None, *_: object) -> None:
    _note_reading()
    if not isinstance(document, dict) or torch.utils.data.get_worker_info():
        return
    if "hangdog" in document:
        export_caveats[:] = document.get("approximate", ())
    holders = (document, *islice(document.values(), 64))
    _read_groups.extend(each["param_groups"] for each in holders if isinstance(each, dict) and "param_groups" in each)
    key = next((key for key in STEP_KEYS if type(document.get(key)) is int), None)
    if key:
        tensors = [
            each for each in nested_values(document) if isinstance(each, torch.Tensor) and samples.can_sample(each)
        ]
        recent = bool(hooks.attempt(_is_from_this_run, source))
        _files.append(_File(key, document[key], "hangdog" in document, recent, set(digests(tensors))))
        _await_first_steps()


def _is_from_this_run(source: Any) -> bool:
    began = float(Path(lifecycle._folder, wire.RUN_BEGAN).read_text())
    return os.stat(source if isinstance(source, (str, os.PathLike)) else source.name).st_mtime > began


def digests(tensors: list[Any]) -> list[int]:
    """Return a checksum of a few elements of each tensor. On a GPU, this waits for the device."""
    return [zlib.crc32(repr(sample.tolist()).encode()) for sample in samples.take(tensors)]


def _state_loaded(_: None, optimizer: Any, state: Any = None) -> None:
    """Record the step count in a state dict that an optimizer has loaded, unless it is Accelerate's empty one."""
    from_file = state is not None and any(state["param_groups"] is groups for groups in _read_groups)
    if optimizer.state or from_file:
        holders = [*optimizer.state.values(), *optimizer.param_groups]
        counts = [each["step"] for each in holders if isinstance(each, dict) and each.get("step") is not None]
        _counters[optimizer] = max(map(int, counts[:: len(counts) // 64 + 1]), default=None)
        _await_first_steps()


def _await_first_steps() -> None:
    """Hook the optimizers' steps, which is only needed in a job that has loaded a checkpoint."""
    global _hook
    _hook = _hook or register_optimizer_step_pre_hook(_before_step)


def _keep_from_compiler(_module: object) -> None:
    global _settle
    _settle = torch.compiler.disable(_settle)
    progress.never_compile(_before_step.__code__)
    progress.never_compile(hooks.quietly.__code__)


def _before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    hooks.quietly(_settle, optimizer)


def _settle(optimizer: Any) -> None:
    if optimizer in _origins:
        return
    _origins[optimizer] = StartingStep(None)  # in case of a failure below
    found = _origins[optimizer] = find_origin(optimizer)
    if found.step and not page.counters[wire.STEPS]:
        page.note(resumed_at=found.step)


def find_origin(optimizer: Any) -> StartingStep:
    """Return how many steps were done before this process began, judging by the checkpoints that it has loaded."""
    file, loaded, counter = _file_of(optimizer), optimizer in _counters, _counters.get(optimizer)
    if file and file.rescued:
        return StartingStep(file.step)
    if counter is not None:
        return StartingStep(counter)
    if file and (loaded or file.from_this_run):
        return StartingStep(file.step, f"`step` counts on from the `{file.key}` of the job's own checkpoint")
    if file:
        return StartingStep(
            0, f"`step` counts from the weights that the job loaded, whose `{file.key}` was {file.step}"
        )
    return StartingStep(None if loaded else 0)


def has_loaded_export(optimizer: Any) -> bool:
    """Return whether an optimizer's weights are those of a file of `--rescue` that the job has read."""
    return bool((file := _file_of(optimizer)) and file.rescued)


def _file_of(optimizer: Any) -> _File | None:
    """Return the loaded checkpoint that matches more than half of the optimizer's sampled weights, or None."""
    if not _files or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    own = digests(samples.chosen(optimizer))

    def shared(file: _File) -> int:
        return sum(digest in file.digests for digest in own)

    best = max(reversed(_files), key=lambda file: (shared(file), file.rescued))
    return best if 2 * shared(best) > len(own) else None
