"""Describes a runtime, such as Ray, in which a driver has tasks run by workers, and methods by actors."""

from .base import Record, Stack


class Task(Record):
    """Describes a task that a Ray worker is running."""

    id: str
    name: str = ""  # as the user wrote it: `load`, or `Learner.train`
    thread: int | None = None  # `Thread.ident`; None where an event loop runs it


class Owed(Record):
    """Describes an unfinished Ray task whose result a thread is waiting for."""

    task: str
    actor: str = ""  # the id of the one that is to run it; empty if any worker may
    placed: bool = False  # that actor has a process somewhere
    name: str = ""  # empty unless the waiting process submitted it
    needs: dict[str, float] = {}  # the resources of the task, or of its actor
    origin: Stack = ()  # where that actor was made


class Demand(Record):
    """Describes CPUs, GPUs or other resources that a Ray cluster has been asked for, and has not granted."""

    needs: dict[str, float]
    free: dict[str, float]  # on the best node or, for a group, on all together
    total: dict[str, float]
    group: bool = False  # a placement group


class Runner(Record):
    """Describes a process's role in a runtime such as Ray: driver, actor or worker, and its tasks."""

    driver: bool = False
    actor: str = ""  # its id
    kind: str = ""  # that actor's class
    name: str = ""  # that the user gave it
    internal: bool = False  # the class is the runtime's own
    asynchronous: bool = False
    holds: dict[str, float] = {}  # an actor's resources
    tasks: tuple[Task, ...] = ()
    demands: tuple[Demand, ...] = ()  # a driver's view of the whole cluster, in a thorough look
