"""Warns of loaders of different lengths, workers that are started again and again, and too many workers."""

from collections import defaultdict
from collections.abc import Iterator

from ..model.health import Health, Trainer
from ..model.processes import Loader
from ..model.units import duration, size
from .words import at, name

LEAST_RESTARTS = 2
LEAST_LOST_S = 5.0
LEAST_LOST_SHARE = 0.05
WORKERS_PER_CORE = 3  # workers that wait for storage need no core, so only far more than that is wrong
LEAST_CROWD = 10
MEMORY_SHORT = 0.9


def uneven(health: Health) -> Iterator[tuple[str, str]]:
    """Yield (key, warning) if a training DataLoader's length differs between ranks, unless they survived an epoch."""
    if any(trainer.joins for trainer in health.trainers):
        return
    alike: dict[object, list[tuple[Trainer, Loader]]] = defaultdict(list)
    for trainer in health.trainers:
        for loader in trainer.loaders:
            if trainer.rank is not None and loader.length:
                alike[loader.created, loader.iterated].append((trainer, loader))
    for pairs in alike.values():
        lengths = sorted(loader.length or 0 for _, loader in pairs)
        one_each = len({trainer.pid for trainer, _ in pairs}) == len(pairs)
        coped = all(loader.passes > 1 for _, loader in pairs)
        if lengths[0] != lengths[-1] and one_each and not coped and any(loader.training for _, loader in pairs):
            short, long = (name([t for t, each in pairs if each.length == n]) for n in (lengths[0], lengths[-1]))
            where = at(pairs[0][1].created)
            yield (
                f"uneven{where}",
                f"the loader{where} has {lengths[0]} batches on {short} and {lengths[-1]} on {long}. Unless the loop "
                f"evens that out, the job will hang after batch {lengths[0]}: give every rank the same number, or "
                "use `model.join()`.",
            )


def restarts(health: Health) -> Iterator[tuple[str, str]]:
    for trainer in health.trainers:
        for loader, start_s in zip(trainer.loaders, trainer.starts_s, strict=False):
            again = loader.passes - 1
            if loader.persistent or start_s is None or again < LEAST_RESTARTS:
                continue
            # The rest of the wait for a first batch is the loading itself, which persistent workers do not spare.
            lost_s = min(start_s * again, loader.startup_s)
            share = lost_s / max(health.now - health.since, lost_s, 1)
            if lost_s >= LEAST_LOST_S and share >= LEAST_LOST_SHARE:
                yield (
                    f"restarts{at(loader.created)}",
                    f"the loader{at(loader.created)} starts its workers anew for each pass. `persistent_workers=True` "
                    f"would save {lost_s / again:.1f} s each time: {duration(lost_s)} so far, {share:.0%} of the run.",
                )


def crowding(health: Health) -> Iterator[tuple[str, str]]:
    # Loaders take turns, so only each trainer's largest counts.
    busy = sum(max((each.workers for each in trainer.loaders), default=0) for trainer in health.trainers)
    if health.cores and busy >= LEAST_CROWD and busy > WORKERS_PER_CORE * health.cores:
        fitting = max(1, int(health.cores / len(health.trainers)))
        cores = "1 core" if health.cores == 1 else f"{health.cores:g} cores"
        yield (
            "cores",
            f"{busy} loader workers share {cores} on this node. Unless they mostly wait for storage, "
            f"set `num_workers={fitting}`, or ask for more cores.",
        )
    used = next((series.points[-1][1] for series in health.history if series.metric == "memory"), 0)
    held = sum(trainer.workers_memory or 0 for trainer in health.trainers)
    count, limit = sum(len(trainer.workers) for trainer in health.trainers), health.memory_limit
    if limit and used >= MEMORY_SHORT * limit and held >= limit / 2 and count > len(health.trainers):
        yield (
            "workers' memory",
            f"{count} loader workers hold {size(held)}, and {size(used)} of the {size(limit)} of memory is in use. "
            "Lower `num_workers` or `prefetch_factor` before the kernel kills one.",
        )
