"""Tells of steps that have become slower than the job's own earlier ones, and where the extra time goes."""

from collections.abc import Iterator, Sequence

from ..collect.source.reader import SourceReader
from ..model.nodes import name_nodes
from ..model.notices import Notice
from ..model.pace import DeviceUse, Pace, Slowdown, sampling_error
from ..model.ranks import name_ranks
from ..model.samples import RankSample
from . import pace_words
from .words import locate

# The factor from which a slowdown is told. A model's work grows by design, as when its frozen layers begin to train.
LEAST_FACTORS = {"data": 1.5, "compute": 3.0}
USUAL_FACTOR = 2.0
LEAST_SHARE_GAINED = 0.2
RECENT_WINDOWS = 4
MOST_STARVED = 0.15
LOW_CLOCK = 0.85  # of the GPU's own earlier one

_FIXES = {
    "data": "Check the storage, and whether the samples have become costlier to read.",
    "waiting": "All ranks wait longer, so check the network, and whether they take turns at being slow.",
    "saving": "Save less often, or in the background.",
    "validation": "Validate less often.",
}
_USUAL_FIX = "Look there for something that grows from step to step, or that should not run at every step."


def find(samples: Sequence[RankSample], reader: SourceReader) -> Iterator[Notice]:
    paces = [(each, each.pace) for each in samples if each.pace]
    slowed = [(each, pace.slowdown, pace.device) for each, pace in paces if pace.slowdown]
    if throttled := [(each, change, gpu) for each, change, gpu in slowed if gpu and _is_throttled(gpu)]:
        _, change, gpu = throttled[0]
        sign = f"{pace_words.clock(gpu)}, down from {gpu.best_clock_mhz:.0f} MHz."
        yield _notice([each[0] for each in throttled], change, sign, pace_words.CLOCK_FIX)
        return
    faults = [(each, change) for each, change, _ in slowed if _is_a_fault(change)]
    # Ranks that are held up wait for the culprit. Only if all are is the cause in the network or on the GPUs.
    own = [(each, change) for each, change in faults if change.spot.state != "held"]
    if not own and len(faults) < max([1, len(samples), *(each.world_size or 1 for each in samples)]):
        return
    worst, change = max(own or faults, key=lambda each: each[1].spot_now_s - each[1].spot_before_s)
    spot, gained_s = change.spot, change.spot_now_s - change.spot_before_s
    if not (slow := _as_slow_as(worst, samples, change.step, gained_s / 2)):
        return
    sign = pace_words.where(spot, gained_s / (change.now_s - change.before_s))
    device = worst.pace.device if worst.pace else None
    if device and not (device.may_hold_its_host and spot.may_launch):
        sign += " The host waits there for the GPU." if spot.state == "held" else " The host is slow, not the GPU."
    notice = _notice(slow, change, sign, _FIXES.get(spot.part, _USUAL_FIX))
    notice.locations = locate(spot.frames)
    yield notice


def _as_slow_as(worst: RankSample, samples: Sequence[RankSample], step: int, margin_s: float) -> list[RankSample]:
    """Return the ranks that have lately worked as long in a step as this one. Return none until all have reported."""
    if worst.rank is None:
        return [worst]
    ranks = [each for each in samples if each.rank is not None and each.pace and each.pace.windows]
    busy = {each.rank: seconds for each in ranks if (seconds := _busy_s(each.pace, step)) is not None}
    if len(busy) < len(ranks):
        return []
    return [each for each in ranks if busy[each.rank] >= busy[worst.rank] - margin_s]


def _busy_s(pace: Pace | None, step: int) -> float | None:
    """Return the seconds of a recent step in which a rank was not held up, or None if those came before `step`."""
    recent = pace.windows[-RECENT_WINDOWS:] if pace else ()
    if not recent or recent[0].step <= step:
        return None
    return sum(each.total_s - each.held_s for each in recent) / sum(each.steps for each in recent)


def _is_throttled(gpu: DeviceUse) -> bool:
    return bool(gpu.throttled) and 0 < gpu.clock_mhz <= LOW_CLOCK * gpu.best_clock_mhz


def _is_a_fault(change: Slowdown) -> bool:
    """Return whether a slowdown is more than a curriculum, a larger batch or a loaded machine would explain."""
    spot = change.spot
    growth = change.batch_growth * change.input_growth ** {"compute": 2, "waiting": 2, "data": 1}.get(spot.part, 0)
    if change.least_s < change.before_s * growth * LEAST_FACTORS.get(spot.part, USUAL_FACTOR):
        return False
    # A wait for other threads suffers from load at each of them, and so by more than could be measured here.
    if change.starved > MOST_STARVED and (spot.state == "held" or spot.part == "data"):
        return False
    # A slower processor, or more work of the same kind, leaves each line its share of the step.
    now, before = change.spot_now_s / change.now_s, change.spot_before_s / change.before_s
    is_uneven = now - before >= max(LEAST_SHARE_GAINED, sampling_error((now, before), change.samples))
    return is_uneven or spot.state == "held" or (spot.state == "asleep" and spot.part != "compute")


def _notice(slow: Sequence[RankSample], change: Slowdown, sign: str, fix: str) -> Notice:
    ranks = sorted(each.rank for each in slow if each.rank is not None)
    step = slow[0].resumed_at + change.step
    who = f" on {name_ranks(ranks)} ({name_nodes({each.node for each in slow})})" if ranks else ""
    now, before = pace_words.seconds(change.now_s), pace_words.seconds(change.before_s)
    return Notice(
        "slowdown", f"since step {step:,}, a step{who} has gone from {before} to {now}. {sign}", fix, step, ranks
    )
