"""Tells of a training loader whose length differs between ranks."""

from collections import defaultdict
from collections.abc import Iterator

from ..model.health import Health, Trainer
from ..model.notices import Notice
from ..model.processes import Loader
from .words import at, locate, name, ranks_of


def find(health: Health) -> Iterator[Notice]:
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
            short, long = ([t for t, each in pairs if each.length == n] for n in (lengths[0], lengths[-1]))
            created = pairs[0][1].created
            yield Notice(
                "uneven-loaders",
                f"the loader{at(created)} has {lengths[0]} batches on {name(short)} and {lengths[-1]} on {name(long)}. "
                f"Unless the loop evens that out, the job will hang after batch {lengths[0]}.",
                "Give every rank the same number, or use `model.join()`.",
                ranks=ranks_of(short),
                locations=locate(created),
                key=at(created),
            )
