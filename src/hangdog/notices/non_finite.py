"""Tells of weights that have become NaN or infinite, and of the rank whose loss was so first."""

from collections.abc import Iterator, Sequence

from ..collect.source.reader import SourceReader
from ..model.notices import Notice
from ..model.ranks import name_ranks
from ..model.samples import RankSample
from ..model.training import NonFinite
from .words import locate, quoted

LEAST_SAMPLES = 2  # A job may notice it too, and go back to a checkpoint.
_FIX = (
    "Go back to a checkpoint from before. Look in that step's batches for an empty mask or a division by zero, or "
    "else lower the learning rate."
)


def find(ranks: Sequence[RankSample], _: SourceReader) -> Iterator[Notice]:
    found = [(rank, record) for rank in ranks if (record := _lasting(rank))]
    if not found:
        return
    rank, first = min(found, key=lambda pair: pair[1].step)
    step = rank.resumed_at + first.step
    summary = f"the weights hold NaN or infinity after step {step} ({quoted(first.names)})"
    if first.last_finite is None:
        summary += ", the first that was checked."
    else:
        summary += f"; they were finite after step {rank.resumed_at + first.last_finite}."
    losses = [(record.loss, each) for each, record in found if record.loss]
    # Another node's samples may be older, and one of its ranks may have been first.
    trainers = [each for each in ranks if each.training.weights]
    lags = any(each.steps <= step and not each.training.has_exited for each in trainers)
    if losses and lags and not rank.training.has_exited:
        return
    if lags or len(trainers) < (rank.world_size or 1):
        losses = []
    loss = min((loss for loss, _ in losses), key=lambda loss: loss[0], default=None)
    blamed = [each.rank for own, each in losses if loss and own[0] == loss[0] and each.rank is not None]
    if loss and blamed:
        summary += f" In step {rank.resumed_at + loss[0]}, the loss of {name_ranks(blamed)} was not finite."
    stack = loss[1] if loss else next(iter(rank.training.code.steps), ())
    yield Notice("non-finite", summary, _FIX, step, blamed, locate(stack))


def _lasting(rank: RankSample) -> NonFinite | None:
    """Return a rank's record of weights that stayed non-finite, or that its last optimizer ended with."""
    for weights in rank.training.weights:
        is_last = rank.training.has_exited and weights is rank.training.weights[-1]
        if weights.non_finite and (weights.non_finite.samples >= LEAST_SAMPLES or is_last):
            return weights.non_finite
    return None
