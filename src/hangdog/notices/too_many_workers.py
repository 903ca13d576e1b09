"""Tells of more loader workers than a node has cores or memory for."""

from collections.abc import Iterator

from ..model.health import Health
from ..model.notices import Notice
from ..model.units import size

WORKERS_PER_CORE = 3  # workers that wait for storage need no core, so only far more than that is wrong
LEAST_CROWD = 10
MEMORY_SHORT = 0.9


def find(health: Health) -> Iterator[Notice]:
    # Loaders take turns, so only each trainer's largest counts.
    busy = sum(max((each.workers for each in trainer.loaders), default=0) for trainer in health.trainers)
    if health.cores and busy >= LEAST_CROWD and busy > WORKERS_PER_CORE * health.cores:
        fitting = max(1, int(health.cores / len(health.trainers)))
        cores = "1 core" if health.cores == 1 else f"{health.cores:g} cores"
        yield Notice(
            "too-many-workers",
            f"{busy} loader workers share {cores} on this node.",
            f"Unless they mostly wait for storage, set `num_workers={fitting}`, or ask for more cores.",
            key="cores",
        )
    used = next((series.points[-1][1] for series in health.history if series.metric == "memory"), 0)
    held = sum(trainer.workers_memory or 0 for trainer in health.trainers)
    count, limit = sum(len(trainer.workers) for trainer in health.trainers), health.memory_limit
    if limit and used >= MEMORY_SHORT * limit and held >= limit / 2 and count > len(health.trainers):
        yield Notice(
            "too-many-workers",
            f"{count} loader workers hold {size(held)}, and {size(used)} of the {size(limit)} of memory is in use.",
            "Lower `num_workers` or `prefetch_factor` before the kernel kills one.",
            key="memory",
        )
