"""Notes whether each training of this process has run to its end, since only then may its saved states be removed.

Exit status 0 does not show that: a job also exits with 0 at its own time limit, or from a handler for TERM. A framework
knows its last step and tells us. A hand-written training has run to its end if the process exits cleanly, and every
loop in which it took a step can only end when its work is done. In any doubt its states stay.

Hole: `raise SystemExit` in a source file that is not on the stack of the optimizer's step.
"""

from __future__ import annotations

import sys
import sysconfig
import threading
from collections import ChainMap
from collections.abc import Iterator
from types import FrameType

from ....probe import page, variables
from . import loops

_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_WITHIN_A_STEP = ("torch", "deepspeed", "hangdog", "_hangdog")  # Their loops are over weights, hooks or ranks.

_can_finish: dict[int, dict[object, bool]] = {}  # by training, and then by the stack at which it took a step
_loop_lines: dict[str, set[int]] = {}  # by file, the lines of training loops, except those run at a step limit


def note(training: int, is_finished: bool) -> None:
    """Tell the supervisor whether a clean exit of this process would mean that this training has run to its end."""
    if page.notes.get("trainings", {}).get(training) != is_finished:
        page.note(trainings={**page.notes.get("trainings", {}), training: is_finished})


def examine_loops(training: int) -> None:
    """Note whether the job's loops around the optimizer step that is now running can stop early.

    Call it at every step, since a warm-up loop says nothing of the loop after it. Each stack is examined only once.
    """
    frames, known = list(job_frames()), _can_finish.setdefault(training, {})
    stack = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    if stack not in known:
        known[stack] = False  # This stands if the examination fails.
        note(training, is_finished=False)
        known[stack] = _runs_to_its_end(frames)
        note(training, all(known.values()))


def _runs_to_its_end(frames: list[FrameType]) -> bool:
    has_loop, may_stop = False, False
    for frame in frames:
        file = frame.f_code.co_filename
        try:
            site = loops.CallSite(file, frame.f_lineno)
        except (OSError, SyntaxError):
            may_stop = True
            continue
        # A launcher such as Hydra catches errors around the job, but reports them by itself.
        if site.loops or "-packages/" not in file:
            _loop_lines.setdefault(file, set()).update(site.loop_lines())
            has_loop |= bool(site.loops)
            may_stop |= site.may_stop_early(ChainMap(variables.of_frame(frame), frame.f_globals, frame.f_builtins))
    # Another thread than the main one can die, or be cut short, in a clean exit.
    return has_loop and not may_stop and threading.current_thread() is threading.main_thread()


def is_inside_loop() -> bool:
    """Return whether this thread is running code that was called from within a training loop."""
    return any(frame.f_lineno in _loop_lines.get(frame.f_code.co_filename, ()) for frame in job_frames())


def job_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, the innermost first, except those of Python itself, of torch and of hangdog."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "multiprocessing":  # What lies beyond is the parent's stack, or the `-c` that started a child.
            return
        if package not in _WITHIN_A_STEP and ("-packages/" in file or not file.startswith(_PYTHONS_OWN)):
            yield frame
        frame = frame.f_back
