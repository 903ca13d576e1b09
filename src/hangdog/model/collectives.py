"""Process groups and their operations."""

from .base import Quote, Record, Stack

BACKEND_THREAD = "c10d backend"  # our name for an unnamed native thread that was started with a group


class Group(Record):
    """One backend of a process group. Where a group has two, each counts its operations by itself."""

    ranks: tuple[int, ...]  # global ranks; empty where the evidence does not say
    name: str = ""
    backend: str = ""  # by its own name, such as `nccl2`
    timeout_s: float | None = None


class Operation(Record):
    seq: int  # collectives are counted apart from sends and receives; 0 where there is no number to compare
    name: str  # as in torch.distributed, lower case and without the backend: all_reduce
    sizes: str = ""  # shapes and types of its input, as text to compare
    elements: int | None = None  # of its input, where every member must give as many
    p2p: bool = False
    batched: bool = False  # a send or a receive that has the state of its batch, so it may be over by itself
    on_gpu: bool = False  # queued on a stream, so the thread that issued it has gone on
    thread: int | None = None  # `Thread.ident` of the thread that issued it
    age_s: float | None = None
    timeout_s: float | None = None
    timed_out: bool = False
    time: float = 0.0  # in a log: where it is told of, as in `Event.time`
    stack: Stack = ()  # where it was issued
    novel: bool | None = None  # this rank never made this call after the one before it
    quotes: tuple[Quote, ...] = ()


class Membership(Record):
    """How far one rank has come in one group."""

    group: str  # key in `Snapshot.groups`
    issued: int | None = None  # sequence number of its last collective
    pending: tuple[Operation, ...] = ()  # unfinished, oldest first
    finished: tuple[Operation, ...] = ()  # the last few, oldest first
    issuers: tuple[int, ...] = ()  # `Thread.ident` of each thread that has issued one
    recorded: bool = True  # False: no Flight Recorder, so `pending` says nothing
    overwritten: bool = False  # all its entries are older than the recorder's oldest
    unrecorded_because: str = ""  # set where the backend may have been used, and its recorder was asked for
    quotes: tuple[Quote, ...] = ()
