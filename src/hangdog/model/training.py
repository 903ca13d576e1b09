"""Defines what a rank notes of its own training: samples of its weights, and the lines that train and communicate."""

import msgspec

from .base import Record, Stack

Runs = tuple[tuple[str, tuple[tuple[int, int], ...]], ...]  # for each file, its lines and how often they have run


class TrainingCode(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a rank trains. Its stacks have only the job's own frames."""

    backward: tuple[Stack, ...] = ()
    steps: tuple[Stack, ...] = ()  # of its optimizers
    runs: Runs = ()  # known of rank 0 alone


class WeightSample(Record):
    """The state after one step of an optimizer. A magnitude sums a few absolute values, and is None if not read."""

    number: int  # of this optimizer's step
    step: int  # as the process counts them, with those of other optimizers
    magnitudes: tuple[float | None, ...]
    rate: float | None = None  # the sum of the learning rates of the sampled weights
    backwards: int = 0
    batches: int | None = None


class NonFinite(Record):
    step: int  # the first after which it was seen
    last_finite: int | None
    names: tuple[str, ...]
    samples: int  # in a row that showed it
    loss: tuple[int, Stack] | None = None  # the step and the backward call of a loss that led to it


class Weights(Record):
    """The sampled weights of one optimizer."""

    names: tuple[str, ...]
    steps: int
    serial: int = 0  # how many earlier optimizers had weights of these names
    samples: tuple[WeightSample, ...] = ()  # the finite ones, of which fewer are kept as they age
    replicas: tuple[int, ...] = ()  # the ranks on which DDP is to keep them equal
    shards: tuple[int, ...] = ()  # the ranks over which FSDP2 has spread them
    is_local: bool = False  # the job keeps some steps' gradients local by design
    is_bypassed: bool = False  # no forward pass had gone through the wrapper by the first step
    sampled: tuple[float, float] = (0.0, 0.0)  # first and last, by its own node's clock
    non_finite: NonFinite | None = None


class Training(Record):
    weights: tuple[Weights, ...] = ()
    code: TrainingCode = TrainingCode()
    sites: tuple[Stack, ...] = ()  # of all_reduce on the default group
    reduces: tuple[tuple[int, int], ...] = ()  # for some of those calls: its number, and the index of its site
    joins: bool = False  # it has entered a `Join` block
    has_finished: bool = False  # it has exited with status 0
    has_exited: bool = False
