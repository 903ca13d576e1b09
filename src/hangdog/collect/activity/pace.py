"""Follows one trainer's pace in windows of a few steps, and compares the latest with its quickest earlier ones."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median, mode

from msgspec.structs import replace

from ...model.gpus import Gpu
from ...model.pace import DeviceUse, Pace, Slowdown, Spot, Window, dominant_spot, seconds_under
from .spots import StackSample

LEAST_STEPS, SHORTEST_S, LONGEST_S, AGE_PER_WINDOW = 8, 2.0, 60.0, 20
WINDOWS_KEPT, EARLIER_WINDOWS, RECENT_WINDOWS = 20, 4, 6
SLOWER, MUCH_SLOWER = 1.2, 1.5
SPOTS_TOLD, FRAMES_TOLD, READINGS_KEPT, INPUTS_KEPT = 4, 3, 24, 64

Seconds = dict[Spot, float]


@dataclass
class _Steps:
    """The samples of some consecutive steps."""

    first: StackSample
    steps: int = 0
    batches: int = 0
    samples: int = 0
    total_s: float = 0.0
    held_s: float = 0.0
    # The next two leave out pauses, and the second also the time that a loaded machine explains.
    regular: Seconds = field(default_factory=lambda: defaultdict(float))
    unloaded: Seconds = field(default_factory=lambda: defaultdict(float))
    inputs: deque[int] = field(default_factory=lambda: deque(maxlen=INPUTS_KEPT))

    @property
    def step_s(self) -> float:
        return self.total_s / self.steps

    @property
    def regular_s(self) -> float:
        return sum(self.regular.values()) / self.steps

    def window(self) -> Window:
        seconds = (sum(_own(self.regular).values()), sum(_own(self.unloaded).values()), self.held_s, self.total_s)
        return Window(self.first.steps + self.steps, self.steps, self.samples, *(round(each, 3) for each in seconds))


class PaceMeter:
    """Takes one trainer's samples in order. It does no I/O, and has no clock but theirs."""

    def __init__(self) -> None:
        self.age_s = 0.0  # since its first step
        self._step: list[StackSample] = []  # of the step that has not ended
        self._open: _Steps | None = None
        self._closed: deque[_Steps] = deque(maxlen=WINDOWS_KEPT)
        self._quickest: list[_Steps] = []
        self._slower_from: int | None = None
        self._is_warm = self._is_stage = False
        self._readings: deque[Gpu] = deque(maxlen=READINGS_KEPT)
        self._best_clock_mhz = 0.0

    @property
    def is_slowing(self) -> bool:
        """Whether the steps have just become slower, so that more samples would help to find the line."""
        recent = list(self._closed)[-RECENT_WINDOWS:] if self._slower_from else []
        are_slow = [each.regular_s >= MUCH_SLOWER * _step_s(self._quickest) for each in recent]
        return bool(recent) and are_slow[-1] and not all(are_slow)

    def add(self, sample: StackSample) -> None:
        self._is_stage |= sample.is_stage
        if not sample.steps:
            return
        self.age_s += sample.seconds
        if self._open is None or sample.optimizers != self._open.first.optimizers:
            # Another training has begun, or more layers train, so the earlier pace says nothing.
            self._open, self._step, self._quickest, self._slower_from = _Steps(sample), [], [], None
            self._closed.clear()
            self._is_warm = False
        if self._step and sample.steps != self._step[0].steps:
            self._end_step(self._open, sample)
        same = next((each for each in self._step if each.is_in_pause and each.spot == sample.spot), None)
        if same:  # However long a pause lasts, it then takes little room.
            same.seconds += sample.seconds
        else:
            self._step.append(sample)

    def _end_step(self, steps: _Steps, following: StackSample) -> None:
        has_pause = any(each.is_in_pause for each in self._step)
        for each in self._step:
            steps.total_s += each.seconds
            steps.held_s += each.seconds if each.spot.state == "held" else 0.0
            # Slow workers deliver in bursts, so a long wait for data is part of the regular pace.
            if each.spot.part == "data" or not (has_pause or each.spot.part == "startup"):
                steps.samples += 1
                steps.regular[each.spot] += each.seconds
                steps.unloaded[each.spot] += each.seconds * (1 - each.starved)
                steps.inputs += [each.inputs] if each.inputs else []
        self._step = []
        steps.steps, steps.batches = following.steps - steps.first.steps, following.batches - steps.first.batches
        if steps.steps >= LEAST_STEPS and steps.total_s >= min(max(self.age_s / AGE_PER_WINDOW, SHORTEST_S), LONGEST_S):
            self._open = _Steps(following)
            if self._is_warm:
                self._close(steps)
            self._is_warm = True

    def _close(self, steps: _Steps) -> None:
        self._closed.append(steps)
        latest = list(self._closed)[-EARLIER_WINDOWS:]
        if len(latest) == EARLIER_WINDOWS:
            self._quickest = min(self._quickest or latest, latest, key=_step_s)
            is_slower = steps.regular_s >= SLOWER * _step_s(self._quickest)
            self._slower_from = (self._slower_from or steps.first.steps) if is_slower else None

    def add_gpu(self, gpu: Gpu) -> None:
        """Keep a reading of the trainer's GPU, if it is of regular steps."""
        latest = self._step[-1] if self._step else None
        if latest and not latest.is_in_pause and gpu.utilisation is not None:
            self._readings.append(gpu)
            if len(self._readings) >= EARLIER_WINDOWS:
                self._best_clock_mhz = max(self._best_clock_mhz, self._clock_mhz())

    def summary(self) -> Pace:
        recent = list(self._closed)[-RECENT_WINDOWS:]
        costliest = sorted(_own(_per_step(recent)).items(), key=lambda pair: -pair[1])[:SPOTS_TOLD]
        return Pace(
            windows=tuple(each.window() for each in self._closed),
            spots=tuple((_brief(spot), round(seconds, 6)) for spot, seconds in costliest),
            device=self._device(),
            slowdown=self._slowdown(recent),
            is_stage=self._is_stage,
        )

    def _clock_mhz(self) -> float:
        return median(each.clock_mhz or 0 for each in self._readings)

    def _device(self) -> DeviceUse | None:
        if not self._readings:
            return None
        return DeviceUse(
            name=self._readings[-1].name,
            index=self._readings[-1].index,
            readings=len(self._readings),
            utilisation=_quartiles([each.utilisation or 0 for each in self._readings]),
            memory_traffic=_quartiles([each.memory_traffic or 0 for each in self._readings]),
            clock_mhz=self._clock_mhz(),
            best_clock_mhz=self._best_clock_mhz,
            throttled=mode(each.throttled or "" for each in self._readings),
        )

    def _slowdown(self, recent: Sequence[_Steps]) -> Slowdown | None:
        if self._slower_from is None or recent[0].first.steps < self._slower_from:
            return None
        before, now = _per_step(self._quickest), _per_step(recent)
        extra = {spot: seconds - before.get(spot, 0.0) for spot, seconds in now.items()}
        spot = dominant_spot({spot: max(seconds, 0.0) for spot, seconds in extra.items()})
        top = max(extra, key=extra.__getitem__)
        at_top = [each for each in recent if top in each.regular]
        return Slowdown(
            step=self._slower_from,
            before_s=_step_s(self._quickest),
            now_s=_step_s(recent),
            least_s=sorted(sum(each.unloaded.values()) / each.steps for each in recent)[1],
            spot=_brief(spot),
            spot_before_s=seconds_under(spot, before),
            spot_now_s=seconds_under(spot, now),
            starved=1 - sum(each.unloaded[top] for each in at_top) / sum(each.regular[top] for each in at_top),
            samples=min(sum(each.samples for each in windows) for windows in (self._quickest, recent)),
            input_growth=_growth(self._quickest, recent, lambda each: each.inputs),
            batch_growth=_growth(self._quickest, recent, lambda each: [each.batches / each.steps]),
        )


def _step_s(windows: Sequence[_Steps]) -> float:
    return median(each.step_s for each in windows)


def _quartiles(values: list[int]) -> tuple[float, float]:
    return sorted(values)[len(values) // 4], sorted(values)[len(values) * 3 // 4]


def _own(seconds: Seconds) -> Seconds:
    """Return the part of a thread's time that went into its own share of a step."""
    parts = ("data", "compute", "other")
    return {spot: value for spot, value in seconds.items() if spot.part in parts and spot.state != "held"}


def _per_step(windows: Sequence[_Steps]) -> Seconds:
    steps, found = sum(each.steps for each in windows), defaultdict[Spot, float](float)
    for window in windows:
        for spot, seconds in window.unloaded.items():
            found[spot] += seconds / steps
    return found


def _growth(before: Sequence[_Steps], now: Sequence[_Steps], values: Callable[[_Steps], Iterable[float]]) -> float:
    """Return the factor by which the median of some values has grown, or 1 if it has not or is unknown."""
    then, later = ([value for window in windows for value in values(window)] for windows in (before, now))
    return max(median(later) / median(then), 1.0) if then and later and median(then) else 1.0


def _brief(spot: Spot) -> Spot:
    return replace(spot, frames=spot.frames[:FRAMES_TOLD])
