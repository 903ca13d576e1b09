"""Answers the request for a sample: where the training thread is now, and how quickly it has lately stepped.

It only reads. The thread that answers needs the GIL for a moment, and no call that the job is blocked in notices that.
"""

from __future__ import annotations

import _thread
import os
import sys
import time

from . import hooks, look, page, progress, stacks, variables, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

STEPS_TIMED = 16
MOST_INPUTS = 32
MODULE_CALL = "_wrapped_call_impl"
GPU_MODULES = ("torch.cuda", "torch.xpu")
ENGINE_CALLS = ("_engine_run_backward", "backward", "grad")


def answer(request: wire.Request) -> dict[str, Any]:
    running = sys._current_frames()  # The collector, which could deadlock this call, is paused during a request.
    del running[_thread.get_ident()]
    ident, tid = progress.trainer if progress.trainer[0] in running else (look.main_ident, os.getpid())
    frames = stacks.walk(running.get(ident))
    if frames and frames[0].f_code.co_name in ENGINE_CALLS and "/torch/autograd/" in frames[0].f_code.co_filename:
        frames = stacks.walk(_autograd_frame(running, ident)) + frames
    times = [progress.step_times[-back] for back in range(1, min(len(progress.step_times), STEPS_TIMED + 1) + 1)]
    durations = sorted(times[back] - times[back + 1] for back in range(len(times) - 1))
    return {
        "tid": tid,
        "counters": page.counters[: wire.SPARE_LOADER].tobytes(),
        "stack": [stacks.place(frame) for frame in frames],
        "inputs": hooks.attempt(_input_size, frames),
        "step_age_s": (time.time_ns() - times[0]) / 1e9 if times else 0.0,
        "usual_step_s": durations[len(durations) * 3 // 4] / 1e9 if durations else 0.0,
        "on_gpu": any(getattr(sys.modules.get(name), "_initialized", False) is True for name in GPU_MODULES),
        "cpu_s": time.thread_time(),
    }


def _autograd_frame(running: dict[int, FrameType], caller: int) -> FrameType | None:
    """Return the frame of a native thread that runs Python, as the one does that runs a GPU's backward pass."""
    started = {ident for ident, thread in look.known_threads().items() if type(thread).__name__ != "_DummyThread"}
    return next((frame for ident, frame in running.items() if ident != caller and ident not in started), None)


def _input_size(frames: list[FrameType]) -> int:
    """Return the number of elements in the tensors that the outermost module was called with, or else 0."""
    call = next((frame for frame in reversed(frames) if frame.f_code.co_name == MODULE_CALL), None)
    if call is None:
        return 0
    given, tensor = variables.of_frame(call), sys.modules["torch"].Tensor
    values = [*given["args"], *given["kwargs"].values()]
    for value in values[:MOST_INPUTS]:
        if type(value) in (dict, list, tuple) and len(value) <= MOST_INPUTS:
            values += value.values() if type(value) is dict else value
    return sum(value.numel() for value in values if type(value) is tensor)  # A subclass could run the job's code.
