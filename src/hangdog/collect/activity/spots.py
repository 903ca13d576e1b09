"""Works out what a training thread was doing, from a sample of its stack and the kernel's view of it."""

import functools
import itertools
import re
from dataclasses import dataclass

from ...libraries import parts, torch_core, torch_data, users
from ...model.base import Frame, Stack
from ...model.pace import Inside, Part, Spot, ThreadState
from ...probe import wire
from ..kernel import procfs
from ..probe_client.notes import read_progress
from ..probe_client.probes import Message

PAUSE_STEPS = 3  # A step that takes as long as so many usual ones holds a pause, such as a checkpoint.
MOST_FRAMES = 8

_SYNCS = re.compile(r"\.(item|tolist|cpu|numpy|to|cuda|nonzero|copy_)\(|synchronize|\b(float|int|bool|print)\(|^\s*if ")
_WAITS = re.compile(r"\.wait\(\)")


@dataclass
class StackSample:
    spot: Spot
    seconds: float  # that it stands for
    steps: int
    batches: int = 0
    optimizers: int = 0  # parameter groups that the process has made
    inputs: int = 0  # elements that the model was called with; 0 outside its forward pass
    starved: float = 0.0  # the share of its seconds that other processes may have taken from it
    is_in_pause: bool = False
    is_stage: bool = False
    awaits_workers: bool = False


class ThreadLoad:
    """Reads whether a thread is asleep, and for what share of its recent time on the run queue it had no core."""

    def __init__(self, pid: int) -> None:
        self.tid = self._pid = pid
        self.is_asleep, self.starved = False, 0.0
        self._ran = self._queued = 0

    def read(self) -> None:
        folder = f"/proc/{self._pid}/task/{self.tid}"
        self.is_asleep = not (procfs.read(f"{folder}/stat") or "").rpartition(") ")[2].startswith("R")
        ran, queued = map(int, (procfs.read(f"{folder}/schedstat") or "0 0").split()[:2])
        if ran > self._ran and queued >= self._queued:
            self.starved = (queued - self._queued) / (queued - self._queued + ran - self._ran)
        self._ran, self._queued = ran, queued


class SpotReader:
    """Reads the samples of one trainer, and of its loaders' workers."""

    def __init__(self) -> None:
        self._trains: set[str] = set()  # the job's functions under which weights were seen to be updated
        self._worker: tuple[Stack, ThreadState, float] | None = None

    def note_worker(self, answer: Message, load: ThreadLoad) -> None:
        """Keep what a busy worker was doing, for the trainer's next sample that waits for one."""
        stack = _stack_of(answer)
        if torch_data.runs_worker(stack) and not torch_data.awaits_work(stack):
            inside = tuple(itertools.takewhile(lambda frame: not torch_data.runs_worker((frame,)), stack))
            self._worker = (users(inside), *_state_of(stack, load))

    def read(self, answer: Message, notes: wire.Notes, load: ThreadLoad, seconds: float) -> StackSample:
        stack, counters = _stack_of(answer), memoryview(answer["counters"]).cast("q")
        frames, part, (state, starved) = users(stack), parts.work_part(stack), _state_of(stack, load)
        if parts.updates_weights(stack):
            self._trains.update(frame.function for frame in frames)
        if awaits_workers := torch_data.AWAITS_BATCH.on(stack) is not None:
            if worker := self._worker:
                frames, state, starved, self._worker = worker[0] + frames, worker[1], worker[2], None
        elif held := _held_part(stack, "rank" in notes, load.is_asleep, answer["on_gpu"] and part != "data"):
            part, state, starved = held, "held", load.starved
        phase = parts.named_part(notes.get("phase") or "") or parts.phase_part(stack, self._trains)
        if not (counters[wire.STEPS] or counters[wire.MARKS] or counters[wire.BATCHES] > 1):
            phase = "startup"
        elif not phase and answer["step_age_s"] > answer["usual_step_s"]:
            phase = "validation" if read_progress(notes, counters).current_phase == "validation" else None
        in_worker, in_backward = len(frames) > len(users(stack)), torch_core.AUTOGRAD_ENGINE.on(stack)
        inside: Inside = "worker" if in_worker else "backward" if in_backward else ""
        return StackSample(
            Spot(phase or part, state, frames[:MOST_FRAMES], inside),
            seconds,
            steps=counters[wire.STEPS],
            batches=counters[wire.BATCHES],
            optimizers=counters[wire.PARAMETER_GROUPS],
            inputs=answer["inputs"] or 0,
            starved=starved,
            is_in_pause=answer["step_age_s"] > PAUSE_STEPS * answer["usual_step_s"],
            is_stage=parts.is_pipeline_stage(stack),
            awaits_workers=awaits_workers,
        )


def _state_of(stack: Stack, load: ThreadLoad) -> tuple[ThreadState, float]:
    """Return whether a thread runs or sleeps, and the share of its time there that a loaded machine may explain."""
    if load.is_asleep and stack and not parts.waits_for_the_job(stack[0]):
        return "asleep", 0.0
    return "running", load.starved


def _held_part(stack: Stack, is_rank: bool, is_asleep: bool, on_gpu: bool) -> Part | None:
    """Return `waiting` for a thread that waits for other ranks, `compute` for one that waits for its GPU, or None.

    A host cannot tell its GPU's kernels from the collectives among them, so only its own calls count as waiting.
    """
    if not stack:
        return None
    if is_rank and parts.is_in_collective(stack, is_asleep and not on_gpu):
        return "waiting"
    if is_rank and (is_asleep or on_gpu) and not parts.waits_for_the_job(stack[0]) and _calls(stack[0], _WAITS):
        return "waiting"
    return "compute" if on_gpu and (stack[0] in torch_core.AUTOGRAD_ENGINE or _calls(stack[0], _SYNCS)) else None


@functools.lru_cache(maxsize=4096)
def _calls(frame: Frame, pattern: re.Pattern[str]) -> bool:
    lines = (procfs.read(frame.file) or "").split("\n") if frame.file.endswith(".py") else []
    return 0 < frame.line <= len(lines) and pattern.search(lines[frame.line - 1]) is not None


def _stack_of(answer: Message) -> Stack:
    return _shared(tuple(itertools.starmap(_frame, answer["stack"])))


_frame = functools.lru_cache(maxsize=4096)(Frame)


@functools.lru_cache(maxsize=256)
def _shared(stack: Stack) -> Stack:
    """Return the same object for equal stacks, since the libraries remember their answers by a stack's identity."""
    return stack
