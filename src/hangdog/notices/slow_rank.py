"""Tells of one rank that makes the others wait at every step."""

from collections.abc import Iterator
from statistics import mean

from ..model.health import Health, Trainer
from ..model.notices import Notice
from .words import name, ranks_of

OTHERS_WAIT = 0.5
CULPRIT_WAITS = 0.15
GPU_SAMPLES = 24
OTHERS_BUSY_PERCENT = 90
CULPRIT_BUSY_PERCENT = 60
_FIX = "Look for what differs there: its data, its storage, its cores, or work that only it does."


def find(health: Health) -> Iterator[Notice]:
    ranks = [trainer for trainer in health.trainers if trainer.rank is not None]
    steps = [trainer.steps for trainer in ranks]
    if len(ranks) < 2 or max(steps) - min(steps) > 1 + max(steps) // 50:  # not in step, so not waiting for each other
        return
    on_gpus = any(trainer.gpus for trainer in ranks)
    shares = [(_gpu_percent(health, trainer) if on_gpus else trainer.waiting, trainer) for trainer in ranks]
    known = sorted(((share, trainer) for share, trainer in shares if share is not None), key=lambda pair: pair[0])
    if len(known) < len(ranks):
        return
    (least, culprit), (next_least, _) = known[:2]
    if on_gpus and least <= CULPRIT_BUSY_PERCENT and next_least >= OTHERS_BUSY_PERCENT:
        sign = f"its GPU is busy {least:.0f}% of the time, and theirs, which spin as they wait, {next_least:.0f}%"
    elif not on_gpus and least <= CULPRIT_WAITS and next_least >= OTHERS_WAIT:
        sign = f"they wait for at least {next_least:.0%} of each step, and it for {least:.0%}"
    else:
        return
    yield Notice(
        "slow-rank", f"{name([culprit])} keeps the other ranks waiting: {sign}.", _FIX, ranks=ranks_of([culprit])
    )


def _gpu_percent(health: Health, trainer: Trainer) -> float | None:
    """Return a rank's recent mean GPU utilisation, from the busier half of the samples, to ignore one checkpoint."""
    for series in health.history:
        if series.metric == "gpu-utilisation" and series.gpu in trainer.gpus:
            values = [value for time, value in series.points[-GPU_SAMPLES:] if time >= health.since]
            if len(values) == GPU_SAMPLES and _kept_moving(health, trainer):
                return max(mean(values[: GPU_SAMPLES // 2]), mean(values[GPU_SAMPLES // 2 :]))
    return None


def _kept_moving(health: Health, trainer: Trainer) -> bool:
    steps = next((each.points for each in health.history if each.metric == "steps" and each.pid == trainer.pid), ())
    return len({value for _, value in steps[-GPU_SAMPLES:]}) >= GPU_SAMPLES * 3 // 4
