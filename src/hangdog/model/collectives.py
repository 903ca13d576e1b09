"""Describes process groups and their operations."""

import msgspec

from .base import Quote, Record, Stack

BACKEND_THREAD = "c10d backend"  # our name for an unnamed native thread that was started with a group
UNRECORDED = -1  # in a history: a number that has no entry
RUNS_COMPARED = 32


class Group(Record):
    """Describes one backend of a process group. Where a group has two, each counts its operations by itself."""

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
    steps_since: int = 0  # the optimizer steps that Python has queued behind it on a GPU
    timeout_s: float | None = None
    timed_out: bool = False
    order: int = 0  # as in `Event`
    stack: Stack = ()  # where it was issued
    novel: bool | None = None  # this rank never made this call after the one before it
    quotes: tuple[Quote, ...] = ()

    @property
    def payload(self) -> tuple[int | None, str | None]:
        """The count and the type of its input's elements. Every member must give the same, where they are not None."""
        dtype, shape, _ = self.sizes.partition("[")
        return self.elements, dtype if dtype and shape else None

    @property
    def is_transfer(self) -> bool:
        """Whether this is a point-to-point send or receive, judged by its name where the `p2p` flag is not set."""
        return self.p2p or self.name.startswith(("send", "recv"))


class Site(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Holds a collective's name and the stack that issued it, without library frames that do not identify the call."""

    name: str
    stack: Stack


class History(Record):
    """Records the places in the code at which a rank issued its latest collectives in one group."""

    last: int  # the number of the newest
    sites: tuple[Site, ...]
    runs: tuple[tuple[int, int], ...]  # oldest first: an index into `sites`, and how many calls in a row it made

    @property
    def lately(self) -> tuple[tuple[Site, int], ...]:
        """Return the latest collectives' call stacks, each with its repeats in a row, bar the oldest, partial run."""
        runs = self.runs[1:][-RUNS_COMPARED:]
        return tuple((self.sites[index], count) for index, count in runs if 0 <= index < len(self.sites))

    def site_of(self, number: int) -> Site | None:
        """Return where the collective with this sequence number was issued, without expanding the whole history."""
        last = self.last
        for index, count in reversed(self.runs):
            if last - count < number <= last:
                return self.sites[index] if 0 <= index < len(self.sites) else None
            last -= count
        return None

    def by_number(self) -> dict[int, Site]:
        indices = [index for index, count in self.runs for _ in range(count)]
        numbered = enumerate(indices, self.last - len(indices) + 1)
        return {number: self.sites[index] for number, index in numbered if 0 <= index < len(self.sites)}


class Membership(Record):
    """Records how far one rank has come in one process group, and which operations it has not finished."""

    group: str  # key in `Snapshot.groups`
    issued: int | None = None  # sequence number of its last collective
    pending: tuple[Operation, ...] = ()  # unfinished, oldest first
    finished: tuple[Operation, ...] = ()  # the last few, oldest first
    issuers: tuple[int, ...] = ()  # `Thread.ident` of each thread that has issued one
    recorded: bool = True  # False: no Flight Recorder, so `pending` says nothing
    overwritten: bool = False  # all its entries are older than the recorder's oldest
    unrecorded_because: str = ""  # set where the backend may have been used, and its recorder was asked for
    history: History | None = None
    quotes: tuple[Quote, ...] = ()


class Exchange(Record):
    """Describes an MPI call that a thread is in."""

    thread: int  # `Thread.ident`
    name: str  # as the user spells it
    group: int  # the same for all communicators that have these members
    ranks: tuple[int, ...]  # empty for all
    seq: int  # among this rank's collectives in that group; 0 for a send or a receive
    peer: int | None


class Exchanges(Record):
    calls: tuple[Exchange, ...]
    begun: dict[int, int]  # how many collectives, by group
