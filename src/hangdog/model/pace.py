"""Defines where a job's time goes, and how its pace changes. All of it is estimated from samples of stacks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

import msgspec

from .base import Record, Stack
from .report import Location

Part = Literal["startup", "data", "compute", "waiting", "validation", "saving", "other"]
PARTS: tuple[Part, ...] = get_args(Part)
# A thread is `held` by other ranks or by its GPU. One that is `asleep` waits for storage, the network or a timer.
ThreadState = Literal["running", "asleep", "held"]
Inside = Literal["", "worker", "backward"]
Split = dict[Part, float]  # seconds

MOST_SPANS = 160
SATURATED = 90  # percent of the time that a GPU is busy
SIGMAS = 5  # A thousand ranks that are judged all day meet any smaller error.


class Spot(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a training thread was found doing."""

    part: Part
    state: ThreadState
    frames: Stack = ()  # the job's own; those of a loader's worker come before those that wait for it
    inside: Inside = ""

    @property
    def may_launch(self) -> bool:
        return self.state == "running" and self.part != "data"


class CostlyLine(Record):
    file: str
    line: int
    function: str
    seconds: float

    @property
    def location(self) -> Location:
        return Location(self.file, self.line, self.function)


class Window(msgspec.Struct, array_like=True, gc=False):
    """Sums up a few consecutive steps of one rank."""

    step: int  # the last of them
    steps: int
    samples: int  # that were taken outside pauses, such as validation
    own_s: float  # on its own work, outside pauses
    unloaded_s: float  # the same, without the time in which it waited for a core
    held_s: float
    total_s: float


class DeviceUse(Record):
    """Sums up the recent readings of a rank's GPU."""

    utilisation: tuple[float, float]  # the lower and upper quartiles, since a reading may catch one part of a step
    memory_traffic: tuple[float, float]
    clock_mhz: float  # the median; 0 where the driver does not say
    best_clock_mhz: float = 0.0  # the highest that `clock_mhz` has been
    name: str = ""
    index: int | None = None
    readings: int = 0
    throttled: str = ""  # the driver's reason, if most readings have one

    @property
    def may_hold_its_host(self) -> bool:
        """Whether the GPU's queue may be full. A host then spins at any launch, and that looks like work."""
        return self.utilisation[1] >= SATURATED


class Slowdown(Record):
    """Compares a rank's recent steps with its quickest earlier ones. Times are for one step."""

    step: int  # from which it has been slower
    before_s: float
    now_s: float
    least_s: float  # in all recent windows but one, without pauses and the time in which it waited for a core
    spot: Spot  # where most of the extra time goes
    spot_before_s: float
    spot_now_s: float
    starved: float  # the share of its recent time on the run queue in which the thread had no core
    samples: int  # of the earlier or the recent steps, whichever has fewer
    input_growth: float = 1.0  # the factor by which the model's inputs have grown
    batch_growth: float = 1.0  # and the batches of a step


class Pace(Record):
    """One rank's recent pace, for the notices of slow ranks and slowdowns."""

    windows: tuple[Window, ...] = ()
    spots: tuple[tuple[Spot, float], ...] = ()  # the costliest of its own work, with the seconds in a step
    device: DeviceUse | None = None
    slowdown: Slowdown | None = None
    is_stage: bool = False  # of a pipeline, or it otherwise sends to single ranks


class Span(msgspec.Struct, array_like=True, gc=False):
    """One stretch of a run's history."""

    start: float
    end: float
    step: int  # at its end
    steps: int  # that were taken in it
    seconds: tuple[float, ...]  # in the order of PARTS

    def join(self, later: "Span") -> "Span":
        seconds = tuple(round(mine + its, 2) for mine, its in zip(self.seconds, later.seconds, strict=True))
        return Span(self.start, later.end, later.step, self.steps + later.steps, seconds)


def thin(spans: Sequence[Span], most: int = MOST_SPANS) -> list[Span]:
    """Return at most so many spans, by joining those neighbours that are shortest together."""
    kept = list(spans)
    while len(kept) > most:
        at = min(range(len(kept) - 1), key=lambda index: kept[index + 1].end - kept[index].start)
        kept[at : at + 2] = [kept[at].join(kept[at + 1])]
    return kept


def mean_split(splits: Sequence[Split]) -> Split:
    return {part: round(sum(each.get(part, 0.0) for each in splits) / (len(splits) or 1), 2) for part in PARTS}


def costliest_lines(lines: Iterable[tuple[Part, CostlyLine]], among: int) -> dict[Part, CostlyLine]:
    """Return each part's costliest line, with its mean seconds `among` so many ranks or nodes."""
    sums: dict[tuple[Part, str, int, str], float] = defaultdict(float)
    for part, each in lines:
        sums[part, each.file, each.line, each.function] += each.seconds / among
    cheapest_first = sorted(sums.items(), key=lambda pair: pair[1])
    return {key[0]: CostlyLine(*key[1:], round(seconds, 2)) for key, seconds in cheapest_first}


def seconds_under(spot: Spot, seconds: Mapping[Spot, float]) -> float:
    """Return the time that was spent at a spot's innermost line, or in anything that this line calls."""
    if not spot.frames:
        return seconds.get(spot, 0.0)
    return sum(value for each, value in seconds.items() if spot.frames[0] in each.frames)


def dominant_spot(seconds: Mapping[Spot, float]) -> Spot:
    """Return the costliest spot, from the innermost of its lines that accounts for half of all the time."""
    top = max(seconds, key=seconds.__getitem__)
    callers = (msgspec.structs.replace(top, frames=top.frames[depth:]) for depth in range(len(top.frames)))
    return next((each for each in callers if seconds_under(each, seconds) >= sum(seconds.values()) / 2), top)


def sampling_error(shares: Iterable[float], draws: int) -> float:
    """Return the most by which two equal shares of time could seem to differ, after so many samples of each."""
    return SIGMAS * math.sqrt(sum(max(share * (1 - share), 0.05) for share in shares) / max(draws, 1))
