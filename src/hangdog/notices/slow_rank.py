"""Tells of ranks that keep the others waiting at step after step, and whether their host or their GPU is slow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low

from ..collect.source.reader import SourceReader
from ..model.nodes import name_nodes
from ..model.notices import Notice
from ..model.pace import SATURATED, DeviceUse, Pace, Spot, Window, dominant_spot, sampling_error, seconds_under
from ..model.ranks import name_ranks
from ..model.samples import RankSample
from . import pace_words
from .words import locate

LEAST_STEPS, LEAST_WINDOWS, WINDOWS_JUDGED = 40, 6, (8, 20)
LEAST_SHARE = 0.2  # of a step that the others lose
STEADY = 0.8  # the share of windows that must show it
LEAST_READINGS, STARVED = 12, 60  # of a GPU; the second is a percentage of utilisation
LOW_CLOCK, LOW_THROTTLED_CLOCK, MORE_TRAFFIC = 0.7, 0.9, 1.5  # as factors of the other GPUs'
LEAST_TRAFFIC = 10

Ranks = list[tuple[RankSample, Pace]]


@dataclass(frozen=True)
class _Step:
    """One rank's mean step over some windows."""

    own_s: float
    unloaded_s: float
    held_s: float
    steady_s: float  # of unloaded work, which most windows reach
    draws: int  # samples that are independent, as those of one step are not
    first: int


def find(samples: Sequence[RankSample], reader: SourceReader) -> Iterator[Notice]:
    ranks = [(each, each.pace) for each in samples if each.rank is not None and each.pace and each.pace.windows]
    if len(ranks) < 2:
        return
    has_stages = any(pace.is_stage for _, pace in ranks)  # Stages do unlike work, and wait for each other by design.
    hosts = (_slow_host(ranks, windows) for windows in WINDOWS_JUDGED if not has_stages)
    if notice := next(filter(None, hosts), None) or _slow_device(ranks, has_stages):
        yield notice


def _mean_step(windows: Sequence[Window]) -> _Step | None:
    steps = sum(each.steps for each in windows)
    if len(windows) < LEAST_WINDOWS or steps < LEAST_STEPS:
        return None
    unloaded = sorted(each.unloaded_s / each.steps for each in windows)
    return _Step(
        own_s=sum(each.own_s for each in windows) / steps,
        unloaded_s=sum(each.unloaded_s for each in windows) / steps,
        held_s=sum(each.held_s for each in windows) / steps,
        steady_s=unloaded[int(len(unloaded) * (1 - STEADY))],
        draws=min(steps, sum(each.samples for each in windows)),
        first=windows[0].step - windows[0].steps,
    )


def _slow_host(ranks: Ranks, windows: int) -> Notice | None:
    """Return a notice if some ranks' own work takes longer than the usual rank's, which waits for as much longer."""
    # The nodes report at different times, so only the steps that most have reported are compared.
    last = median_low(pace.windows[-1].step for _, pace in ranks)
    found = ((rank, pace, _mean_step(_up_to(pace.windows, last)[-windows:])) for rank, pace in ranks)
    steps = [(rank, pace, step) for rank, pace, step in found if step]
    if len(steps) < 2:
        return None
    _, usual_pace, usual = sorted(steps, key=lambda each: each[2].own_s)[(len(steps) - 1) // 2]
    held_s = median_high(step.held_s for _, _, step in steps)
    slow = [
        (rank, pace, step, extra)
        for rank, pace, step in steps
        if _is_slower(step, usual, held_s) and (extra := _extra_time(rank, pace, usual_pace))
    ]
    if not slow:
        return None
    _, pace, step, extra = max(slow, key=lambda each: each[2].own_s)
    spot, lost_s = dominant_spot(extra), step.own_s - usual.own_s
    where = pace_words.where(spot, seconds_under(spot, extra) / lost_s)
    host = _SLOW_HOST if pace.device else ""
    sign = f"they lose {pace_words.seconds(lost_s)} of each {pace_words.seconds(step.own_s + step.held_s)} step"
    notice = _notice([each[0] for each in slow], f"{sign}. {where}{host}", _FIXES[spot.part])
    notice.step, notice.locations = slow[0][0].resumed_at + step.first, locate(spot.frames)
    return notice


def _up_to(windows: Sequence[Window], step: int) -> list[Window]:
    """Return the windows that lie mostly before a step, or none if they end well before it."""
    is_stale = windows[-1].step + 2 * windows[-1].steps < step
    return [] if is_stale else [each for each in windows if each.step - each.steps // 2 <= step]


def _is_slower(step: _Step, usual: _Step, usual_held_s: float) -> bool:
    whole_s, lost_s = step.own_s + step.held_s, step.unloaded_s - usual.own_s
    if lost_s <= 0:
        return False
    shares = [each.own_s / (each.own_s + each.held_s) for each in (step, usual) if each.own_s]
    is_clear = lost_s / whole_s >= max(LEAST_SHARE, sampling_error(shares, min(step.draws, usual.draws)))
    return is_clear and step.steady_s - usual.own_s >= lost_s / 3 and usual_held_s - step.held_s >= lost_s / 2


def _extra_time(rank: RankSample, pace: Pace, usual: Pace) -> dict[Spot, float]:
    """Return a slow rank's extra seconds in a step at each spot. Return none if that is no fault, or may be a wait."""
    usual_spots = dict(usual.spots)
    extra = {spot: max(seconds - usual_spots.get(spot, 0.0), 0.0) for spot, seconds in pace.spots}
    if not any(extra.values()):
        return {}
    top = dominant_spot(extra)
    does_chores = rank.rank == 0 and top.part == "other" and not seconds_under(top, usual_spots)
    may_wait = pace.device and pace.device.may_hold_its_host and top.may_launch
    return {} if does_chores or may_wait else extra


def _slow_device(ranks: Ranks, has_stages: bool) -> Notice | None:
    """Return a notice if some GPUs differ from the others, which spin as they wait and so always seem busy."""
    gpus = [(rank, pace, gpu) for rank, pace in ranks if (gpu := pace.device) and gpu.readings >= LEAST_READINGS]
    if len(gpus) < 2 or len({gpu.name for _, _, gpu in gpus}) > 1:
        return None
    usual = DeviceUse(
        utilisation=median_high(gpu.utilisation for _, _, gpu in gpus),
        memory_traffic=median_low(gpu.memory_traffic for _, _, gpu in gpus),
        clock_mhz=median_high(gpu.clock_mhz for _, _, gpu in gpus),
    )
    if usual.utilisation[0] < SATURATED:
        return None
    busy = [(rank, gpu) for rank, _, gpu in gpus if gpu.utilisation[0] >= SATURATED]
    if slow := [(rank, gpu) for rank, gpu in busy if _has_low_clock(gpu, usual)]:
        sign = f"{pace_words.clock(slow[0][1])}, and theirs at {usual.clock_mhz:.0f} MHz."
        return _notice([rank for rank, _ in slow], sign, pace_words.CLOCK_FIX)
    if has_stages:
        return None
    least = MORE_TRAFFIC * max(usual.memory_traffic[1], LEAST_TRAFFIC)
    # Rank 0 may have chores on its GPU, such as an average of the weights.
    if slow := [(rank, gpu) for rank, gpu in busy if gpu.memory_traffic[0] >= least and rank.rank != 0]:
        sign = f"the memory of GPU {slow[0][1].index} is busy {slow[0][1].memory_traffic[0]:.0f}% of the time, and "
        sign += f"that of theirs {usual.memory_traffic[1]:.0f}%. The GPU is slow, and not its host."
        return _notice([rank for rank, _ in slow], sign, _FIXES["compute"])
    usual_pace = next(pace for _, pace, gpu in gpus if gpu.utilisation == usual.utilisation)
    starved = [
        (rank, gpu, _extra_time(rank, pace, usual_pace)) for rank, pace, gpu in gpus if gpu.utilisation[1] <= STARVED
    ]
    if not (starved := [each for each in starved if each[2]]):
        return None
    (_, gpu, extra), spot = starved[0], dominant_spot(starved[0][2])
    sign = f"GPU {gpu.index} is busy {gpu.utilisation[1]:.0f}% of the time, and theirs {usual.utilisation[0]:.0f}%. "
    sign += pace_words.where(spot, seconds_under(spot, extra) / sum(extra.values())) + _SLOW_HOST
    notice = _notice([each[0] for each in starved], sign, _FIXES[spot.part])
    notice.locations = locate(spot.frames)
    return notice


def _has_low_clock(gpu: DeviceUse, usual: DeviceUse) -> bool:
    return 0 < gpu.clock_mhz <= usual.clock_mhz * (LOW_THROTTLED_CLOCK if gpu.throttled else LOW_CLOCK)


def _notice(slow: Sequence[RankSample], sign: str, fix: str) -> Notice:
    numbers = sorted(each.rank or 0 for each in slow)
    who = f"{name_ranks(numbers)} on {name_nodes({each.node for each in slow})}"
    summary = f"{who} {'keeps' if len(slow) == 1 else 'keep'} the other ranks waiting: {sign}"
    return Notice("slow-rank", summary, fix, ranks=numbers, key=min(each.node for each in slow))


_SLOW_HOST = " The host is slow, and the GPU waits for it."
_FIXES = {
    "data": "Look for what makes the data slower there: its shard, its storage or its number of workers.",
    "compute": "Give the ranks equal work, as by balancing the sizes of their batches, or else check that node.",
    "other": "Look for what differs there: its data, its storage, its cores, or work that only it does.",
}
