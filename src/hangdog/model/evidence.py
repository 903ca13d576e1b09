"""Defines everything that a diagnosis may use. An incident stores it, so any diagnosis can be replayed."""

from typing import Literal

import msgspec

from .base import Record, Source, UsageError
from .collectives import Group
from .editions import from_first_edition, from_second_edition
from .events import AnyEvent
from .gpus import Gpu
from .nodes import Launch
from .processes import Process

FORMAT = 1
EDITION = 3  # rises where a field that is left out changes its meaning; `editions` brings older evidence up to date

# lines-missing: a rank may have printed more than was read. ranks-invented: their numbers are our own.
GapKind = Literal["lines-missing", "ranks-invented"]


class Snapshot(Record):
    """Holds the state of all the job's processes, threads and GPUs at one time. Two snapshots never overlap in time."""

    time: float = 0.0
    processes: tuple[Process, ...] = ()
    groups: dict[str, Group] = {}
    gpus: tuple[Gpu, ...] = ()
    silent_nodes: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()  # what could not be seen, and why, as sentences
    absent_nodes: int = 0  # that the job should have, and that have never reported
    launches: dict[str, Launch] = {}  # by node, in a job that has several
    gap_kinds: frozenset[GapKind] = frozenset()  # of those gaps that change what may be concluded
    order: int = 0  # as in `Event`


class Series(Record):
    """Records how one number, such as memory in use, changed over the job's life."""

    metric: Literal[
        "steps", "batches", "rss", "memory", "shm", "descriptors", "gpu-utilisation", "gpu-power", "gpu-memory"
    ]
    points: tuple[tuple[float, float], ...]  # time and value
    node: str = ""
    pid: int | None = None
    rank: int | None = None
    gpu: str | None = None


class Evidence(Record, omit_defaults=False):
    format: int
    origin: Literal["run", "attach", "logs"]
    snapshots: tuple[Snapshot, ...] = ()  # oldest first
    events: tuple[AnyEvent, ...] = ()
    sources: dict[str, Source] = {}  # by `Frame.key`
    history: tuple[Series, ...] = ()
    quiet_s: float | None = None  # since the last progress; None where nobody was counting
    overdue: bool = False  # the quiet has lasted long enough to be called a stall
    healed: bool = False  # the job has just mended a fault by itself, and this is the record of it
    exit_status: int | None = None  # set once the job has ended; negative for a signal
    edition: int = EDITION
    timed_out: bool = False  # a collective's time-out has passed, and the first snapshot is from before that
    job: str = ""  # as in `Report`
    has_clock: bool = True  # False: it has no times, only the order of what happened
    lists_processes: bool = True  # False: any process, and the GPU of any process, may be missing from it
    has_kernel_state: bool = True  # False: no thread's state or pipe was read from /proc, so no wait can be proved
    sampled_only: bool = False  # only a few seconds of samples show whether the job moves


def joined(earlier: Evidence, later: Evidence) -> Evidence:
    snapshots, sources = earlier.snapshots + later.snapshots, earlier.sources | later.sources
    return msgspec.structs.replace(later, snapshots=snapshots, sources=sources)


class _Stamp(msgspec.Struct):
    format: int
    edition: int = 1


def brought_up_to_date(evidence: Evidence, edition: int) -> Evidence:
    """Upgrade evidence that was stored in an older format version, `edition`, by filling in its implicit fields."""
    if edition < 3:  # the origin implied these facts
        evidence.has_clock = evidence.lists_processes = evidence.has_kernel_state = evidence.origin != "logs"
        evidence.sampled_only = evidence.origin == "attach"
        for process in (each for snapshot in evidence.snapshots for each in snapshot.processes):
            if edition < 2:
                from_first_edition(process)
            from_second_edition(process)
    return evidence


def decode_evidence(data: bytes, name: str) -> Evidence:
    try:
        stamp = msgspec.json.decode(data, type=_Stamp)
        if stamp.format > FORMAT:
            raise UsageError(f"{name} has format {stamp.format} and this hangdog reads up to {FORMAT}: upgrade hangdog")
        return brought_up_to_date(msgspec.json.decode(data, type=Evidence), stamp.edition)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{name} is not hangdog evidence: {error}") from error
