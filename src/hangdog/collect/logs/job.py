"""What the parsers have learnt so far. Every collection here is bounded, and keeps the latest."""

import signal
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from ...model.base import Quote, Source
from ...model.collectives import Group, Membership
from ...model.events import AnyEvent, Step
from ...model.evidence import GapKind
from ...model.gpus import Gpu
from ...model.processes import Error, Exit
from ...model.threads import Thread
from .lines import Line, Stream
from .stamps import Stamp, find_stamp

MOST_RANKS = 32_768
MOST_NAMELESS = 512
MOST_EVENTS = 8192  # of each type
MOST_FRAMES = 128
MOST_THREADS = 128
LOOKS_KEPT = 4
KEPT = 6  # errors, steps or quotes of one process
HEADING_REACH = 4  # lines

T = TypeVar("T")
K = TypeVar("K")


def keep(items: list[T], item: T, most: int = KEPT) -> None:
    items.append(item)
    del items[:-most]


def put(table: dict[K, T], key: K, value: T, most: int) -> T:
    """Store `value` as the newest entry, at the cost of the oldest if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value


def signal_code(name: str) -> int | None:
    """The exit code for `SIGKILL`, or for `Killed` as the C library calls it."""
    name = name.strip().lower()
    return next((-number for number in signal.Signals if name in (number.name.lower(), _described(number))), None)


def _described(number: int) -> str:
    return (signal.strsignal(number) or "").lower()


@dataclass(slots=True, eq=False)
class Draft:
    """The facts known under one name for a process: its rank, its pid, or just the stream that it wrote to."""

    rank: int | None = None
    pid: int | None = None
    node: str = ""
    stream: Stream | None = None  # set while it may turn out to be that stream's rank
    name: str = ""
    parent: "Draft | None" = None
    child: bool = False  # started by multiprocessing
    joined: bool = False
    unwound: bool = False  # its main thread has printed its last traceback
    device: int | None = None
    looks: list[tuple[Thread, ...]] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    memberships: dict[str, Membership] = field(default_factory=dict)
    recorded: dict[str, Membership] = field(default_factory=dict)  # from its Flight Recorder
    members: dict[str, int] = field(default_factory=dict)  # its rank within each group
    communicator: int = 0  # size of the NCCL communicator that `rank` was taken from
    quotes: list[Quote] = field(default_factory=list)


@dataclass(slots=True)
class Launcher:
    """What one torchrun said of its workers."""

    pids: dict[int, Draft] = field(default_factory=dict)
    local_ranks: dict[int, int] = field(default_factory=dict)  # by pid


class Job:
    def __init__(self) -> None:
        self.named: dict[Hashable, Draft] = {}
        self.nameless: dict[Hashable, Draft] = {}
        self.stream_ranks: dict[Stream, int | None] = {}  # None: several ranks wrote to it
        self.events: dict[type, dict[Hashable, tuple[AnyEvent, Draft | None]]] = {}
        self.launchers: dict[Stream, Launcher] = {}
        self.groups: dict[str, Group] = {}
        self.gpu_rounds: dict[str, list[dict[str, Gpu]]] = {}  # by stream label
        self.sources: dict[str, Source] = {}
        self.gaps: dict[str, None] = {}
        self.gap_kinds: set[GapKind] = set()
        self.world_size: int | None = None
        self.last_step: dict[str, int] = {}  # line number, by file
        self.step_stamps: dict[str, list[Stamp]] = {}  # the last few, by file
        self.later_stamps: dict[str, Stamp] = {}  # by file: the last one since its last step
        self.waited_s: dict[Draft, float] = {}  # time that a timer has counted since the last step
        self.summarised: Draft | None = None  # the worker that torchrun's summary named last
        self.heading: tuple[Line, int] | None = None  # a title that names a rank

    def see(self, line: Line) -> None:
        if line.rank is not None:
            self.heard(line.stream, line.rank)
            if "x across cluster]" in line.text:
                folded = "Ray folded the lines of several ranks into one, so a silent rank may have written them too."
                self.gap(folded, "lines-missing")

    def heard(self, stream: Stream, rank: int) -> None:
        put(self.stream_ranks, stream, rank if self.stream_ranks.get(stream, rank) == rank else None, MOST_RANKS)

    def of_rank(self, rank: int) -> Draft:
        return self.named.get(rank) or put(self.named, rank, Draft(rank=rank), 2 * MOST_RANKS)

    def of_pid(self, line: Line, pid: int, node: str = "") -> Draft:
        key = (node or line.stream, pid)
        return self.named.get(key) or put(self.named, key, Draft(pid=pid, node=node), 2 * MOST_RANKS)

    def of_line(self, line: Line) -> Draft:
        """Whoever wrote the line, as far as its prefixes tell."""
        if line.rank is not None:
            return self.of_rank(line.rank)
        found = self.named.get(line.stream)
        return found or put(self.named, line.stream, Draft(stream=line.stream), 2 * MOST_RANKS)

    def of_key(self, key: Hashable) -> Draft:
        """A process that the log does not name."""
        return self.nameless.get(key) or put(self.nameless, key, Draft(), MOST_NAMELESS)

    def rank_above(self, line: Line) -> int | None:
        """The rank in the title that someone wrote above a dump."""
        if self.heading is None:
            return None
        (title, rank), self.heading = self.heading, None
        return rank if title.stream == line.stream and line.number - title.number <= HEADING_REACH else None

    def add(self, event: AnyEvent, key: Hashable = None, owner: Draft | None = None) -> None:
        """Record an event in place of an earlier one of its type with the same key and owner."""
        put(self.events.setdefault(type(event), {}), (key, owner), (event, owner), MOST_EVENTS)

    def earlier(self, kind: type[T], key: Hashable = None, owner: Draft | None = None) -> T | None:
        event, _ = self.events.get(kind, {}).get((key, owner), (None, None))
        return event if isinstance(event, kind) else None

    def world(self, size: int) -> None:
        if 0 < size <= MOST_RANKS:
            self.world_size = max(size, self.world_size or 0)

    def note_time(self, line: Line) -> None:
        """The line shows that the job had not moved on by its time stamp."""
        if stamp := find_stamp(line.text) or find_stamp(line.stamp):
            self.later_stamps[line.stream.file] = stamp

    def gap(self, sentence: str, *kinds: GapKind) -> None:
        put(self.gaps, sentence, None, KEPT)
        self.gap_kinds.update(kinds)


class Parser:
    """Reads one format from one file."""

    TRIGGERS: ClassVar[tuple[bytes, ...]]  # in lower case; a line with one of them is fed to the parser
    TELLING: ClassVar[tuple[bytes, ...]] = ()  # more triggers, which are looked for however large the log
    ROUTINE: ClassVar[bool] = False  # only the latest of its lines matter

    def __init__(self, job: Job) -> None:
        self.job = job

    def feed(self, line: Line) -> bool | None:
        """True asks for the next few lines too, whatever is in them."""
        raise NotImplementedError

    def close(self) -> None:
        """The file has ended."""
