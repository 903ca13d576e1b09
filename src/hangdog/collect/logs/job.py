"""Holds what the log parsers have learnt so far. Every collection here is bounded, and keeps the latest."""

import signal
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from ...model.base import Quote, Source
from ...model.collectives import Group, Membership
from ...model.events import AnyEvent, Cancelled, Step
from ...model.evidence import GapKind
from ...model.gpus import Gpu
from ...model.processes import Error, Exit
from ...model.threads import Thread
from .lines import LogLine, Stream
from .stamps import Stamp, find_stamp

MOST_RANKS = 32_768
MOST_NAMELESS = 512
MOST_EVENTS = 8192  # of each type
MOST_FRAMES = 128
MOST_THREADS = 128
LOOKS_KEPT = 4
KEPT = 6  # errors, steps or quotes of one process
STAMPS_KEPT = 200
HEADING_REACH = 4  # lines

T = TypeVar("T")
K = TypeVar("K")


def keep(items: list[T], item: T, most: int = KEPT) -> None:
    items.append(item)
    del items[:-most]


def put(table: dict[K, T], key: K, value: T, most: int) -> T:
    """Store and return `value` as the table's newest entry, dropping the oldest if there are more than `most`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value


def signal_code(name: str) -> int | None:
    """Return the negative exit code for a signal's name or description, such as `SIGKILL` or `Killed`."""
    name = name.strip().lower()
    return next((-number for number in signal.Signals if name in (number.name.lower(), _described(number))), None)


def _described(number: int) -> str:
    return (signal.strsignal(number) or "").lower()


@dataclass(slots=True, eq=False)
class ProcessDraft:
    """Collects what a log says about a process known by one rank, pid or line prefix. Such records are merged later."""

    rank: int | None = None
    pid: int | None = None
    node: str = ""
    stream: Stream | None = None  # set while it may turn out to be that stream's rank
    name: str = ""
    parent: "ProcessDraft | None" = None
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

    def forget(self, file: str) -> bool:
        """Drop the facts that were read from a file, and return whether any are left."""

        def stays(quotes: tuple[Quote, ...]) -> bool:
            return not quotes or quotes[0].file != file

        self.looks = [look for look in self.looks if all(stays(thread.quotes) for thread in look)]
        self.errors = [each for each in self.errors if stays(each.quotes)]
        self.exits = [each for each in self.exits if stays(each.quotes)]
        self.steps = [each for each in self.steps if stays(each.quotes)]
        self.quotes = [each for each in self.quotes if each.file != file]
        self.memberships = {
            key: each
            for key, each in self.memberships.items()
            if stays(each.quotes) and all(stays(operation.quotes) for operation in each.pending)
        }
        return any((self.looks, self.errors, self.exits, self.steps, self.quotes, self.memberships, self.recorded))


@dataclass(slots=True)
class LogFile:
    """Holds the parsing state of one log file, such as where the job's latest launch failed or was cancelled."""

    name: str = ""
    lines: int = 0
    world_before: int | None = None  # as the files before it told
    launches: str = ""  # a sentence on the earlier ones
    failure: LogLine | None = None  # the first fatal exception, time-out or exit
    last_word: LogLine | None = None  # of a launcher that has ended
    complaints: int = 0  # since its last step
    cancelled: bool = False
    cancelled_at: Stamp | None = None
    last_own: tuple[Quote, Stamp | None] | None = None  # the last line that the job itself printed
    own_stamps: list[Stamp] = field(default_factory=list)


@dataclass(slots=True)
class Launcher:
    """Holds the pids and local ranks of the workers that one torchrun named in its log."""

    pids: dict[int, ProcessDraft] = field(default_factory=dict)
    local_ranks: dict[int, int] = field(default_factory=dict)  # by pid


class LoggedJob:
    """Collects the facts that all parsers find in the logs of one job."""

    def __init__(self) -> None:
        self.named: dict[Hashable, ProcessDraft] = {}
        self.nameless: dict[Hashable, ProcessDraft] = {}
        self.stream_ranks: dict[Stream, int | None] = {}  # None: several ranks wrote to it
        self.events: dict[type, dict[Hashable, tuple[AnyEvent, ProcessDraft | None]]] = {}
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
        self.waited_s: dict[ProcessDraft, float] = {}  # time that a timer has counted since the last step
        self.summarised: ProcessDraft | None = None  # the worker that torchrun's summary named last
        self.heading: tuple[LogLine, int] | None = None  # a title that names a rank
        self.files: list[LogFile] = []
        self.file = LogFile()  # that is being read
        self._touched: dict[Hashable, ProcessDraft] = {}  # by that file

    def begin_file(self, name: str) -> None:
        self.file, self._touched = LogFile(name, world_before=self.world_size), {}
        self.files.append(self.file)

    def forget_file(self) -> None:
        """Drop all facts from the current file so far, since they were about an earlier launch of the job."""
        name, self.world_size = self.file.name, self.files.pop().world_before
        for key, draft in self._touched.items():
            if not draft.forget(name):
                self.named.pop(key, None)
                self.nameless.pop(key, None)
        for table in self.events.values():
            # The file's own are the newest.
            while table and all(quote.file == name for quote in next(reversed(table.values()))[0].quotes[:1]):
                table.popitem()
        for by_stream in (self.stream_ranks, self.launchers):
            while by_stream and next(reversed(by_stream)).file == name:
                by_stream.popitem()
        for by_file in (self.last_step, self.step_stamps, self.later_stamps):
            by_file.pop(name, None)
        self.begin_file(name)

    def see(self, line: LogLine) -> None:
        if line.rank is not None:
            self.heard(line.stream, line.rank)
            if "x across cluster]" in line.text:
                folded = "Ray folded the lines of several ranks into one, so a silent rank may have written them too."
                self.gap(folded, "lines-missing")

    def heard(self, stream: Stream, rank: int) -> None:
        put(self.stream_ranks, stream, rank if self.stream_ranks.get(stream, rank) == rank else None, MOST_RANKS)

    def _draft(self, key: Hashable, **known: Any) -> ProcessDraft:
        """Return the process record under `key`, creating it with the `known` rank, pid or stream if it is new."""
        table, most = (self.named, 2 * MOST_RANKS) if known else (self.nameless, MOST_NAMELESS)
        return put(self._touched, key, table.get(key) or put(table, key, ProcessDraft(**known), most), 2 * MOST_RANKS)

    def of_rank(self, rank: int) -> ProcessDraft:
        return self._draft(rank, rank=rank)

    def of_pid(self, line: LogLine, pid: int, node: str = "") -> ProcessDraft:
        return self._draft((node or line.stream, pid), pid=pid, node=node)

    def of_line(self, line: LogLine) -> ProcessDraft:
        """Return the record of the process that wrote a log line, identified by the line's rank or other prefix."""
        return self._draft(line.stream, stream=line.stream) if line.rank is None else self.of_rank(line.rank)

    def of_key(self, key: Hashable) -> ProcessDraft:
        """Return the record of a process that the log does not name, stored under a key of the caller's choice."""
        return self._draft(key)

    def rank_above(self, line: LogLine) -> int | None:
        """Return the rank in a title such as `=== rank 3 ===` just above this line, if there is one."""
        if self.heading is None:
            return None
        (title, rank), self.heading = self.heading, None
        return rank if title.stream == line.stream and line.number - title.number <= HEADING_REACH else None

    def add(self, event: AnyEvent, key: Hashable = None, owner: ProcessDraft | None = None) -> None:
        """Record an event in place of an earlier one of its type with the same key and owner."""
        put(self.events.setdefault(type(event), {}), (key, owner), (event, owner), MOST_EVENTS)

    def earlier(self, kind: type[T], key: Hashable = None, owner: ProcessDraft | None = None) -> T | None:
        event, _ = self.events.get(kind, {}).get((key, owner), (None, None))
        return event if isinstance(event, kind) else None

    def world(self, size: int) -> None:
        if 0 < size <= MOST_RANKS:
            self.world_size = max(size, self.world_size or 0)

    def note_time(self, line: LogLine) -> None:
        """Record the line's time stamp as a time at which the job had still made no further step."""
        if stamp := self.file.cancelled_at or find_stamp(line.text) or find_stamp(line.stamp):
            self.later_stamps[line.stream.file] = stamp

    def note_end(self, line: LogLine, final: bool = False) -> None:
        """Record that the line reports a failure. With `final`, it is from a launcher that has ended the job."""
        self.file.failure = self.file.failure or line
        self.file.last_word = line if final else self.file.last_word

    def cancel(self, line: LogLine, event: Cancelled) -> None:
        """Record that the job was ended from outside, keeping the first line that gives each reason."""
        event.quotes = (line.quote(),)
        if not self.earlier(Cancelled, (self.file.name, event.reason)):
            self.add(event, (self.file.name, event.reason))
        if not self.file.cancelled_at:
            self.file.cancelled, self.file.cancelled_at = True, find_stamp(line.stamp) or find_stamp(line.text)
            self.note_time(line)
        self.note_end(line, final=True)

    def gap(self, sentence: str, *kinds: GapKind) -> None:
        put(self.gaps, sentence, None, KEPT)
        self.gap_kinds.update(kinds)


class Parser:
    """The base class of the parsers that each extract one kind of message, such as NCCL's, from one log file."""

    TRIGGERS: ClassVar[tuple[bytes, ...]]  # in lower case; a line with one of them is fed to the parser
    PRIORITY_TRIGGERS: ClassVar[tuple[bytes, ...]] = ()  # more triggers, which are looked for however large the log
    ROUTINE: ClassVar[bool] = False  # only the latest of its lines matter
    LOOKS_BACK: ClassVar[bool] = False  # it also gets the lines before its first, and the file's last lines

    def __init__(self, job: LoggedJob) -> None:
        self.job = job

    def feed(self, line: LogLine) -> bool | None:
        """Parse one log line. Return True to be given the next few lines too, even if they hold no trigger word."""
        raise NotImplementedError

    def close(self) -> None:
        """Record any partly parsed message, now that the log file has ended."""
