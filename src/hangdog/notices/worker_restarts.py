"""Tells of a loader that loses much time by starting its workers anew for each pass."""

from collections.abc import Iterator

from ..model.health import Health
from ..model.notices import Notice
from ..model.units import duration
from .words import at, locate

LEAST_RESTARTS = 2
LEAST_LOST_S = 5.0
LEAST_LOST_SHARE = 0.05


def find(health: Health) -> Iterator[Notice]:
    for trainer in health.trainers:
        for loader, start_s in zip(trainer.loaders, trainer.starts_s, strict=False):
            again = loader.passes - 1
            if loader.persistent or start_s is None or again < LEAST_RESTARTS:
                continue
            # The rest of the wait for a first batch is the loading itself, which persistent workers do not spare.
            lost_s = min(start_s * again, loader.startup_s)
            share = lost_s / max(health.now - health.since, lost_s, 1)
            if lost_s >= LEAST_LOST_S and share >= LEAST_LOST_SHARE:
                yield Notice(
                    "worker-restarts",
                    f"the loader{at(loader.created)} starts its workers anew for each pass.",
                    f"`persistent_workers=True` would save {lost_s / again:.1f} s each time: "
                    f"{duration(lost_s)} so far, {share:.0%} of the run.",
                    locations=locate(loader.created),
                    key=at(loader.created),
                )
