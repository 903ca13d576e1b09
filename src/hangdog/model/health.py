"""Defines the facts behind the notices that are about one node's part of a job that is still moving."""

from .base import Record
from .evidence import Series
from .processes import Loader


class Trainer(Record):
    pid: int
    rank: int | None = None
    steps: int = 0
    loaders: tuple[Loader, ...] = ()
    starts_s: tuple[float | None, ...] = ()  # for each loader, how long its workers usually take to be ready
    joins: bool = False  # it has entered a `Join` block
    workers: tuple[int, ...] = ()  # pids of its loaders' workers
    workers_memory: int | None = None  # their share of the memory in use; measured only when that is short
    descriptor_limit: int | None = None
    shared_memory: int = 0  # that it had mapped at the last peak
    gpus: tuple[str, ...] = ()


class Health(Record):
    trainers: tuple[Trainer, ...] = ()
    history: tuple[Series, ...] = ()
    since: float = 0.0  # when the job first made progress; what came before is start-up
    now: float = 0.0
    cores: float | None = None
    memory_limit: int | None = None
    shared_memory_limit: int | None = None
    gpu_memory_limits: dict[str, int] = {}  # by UUID
