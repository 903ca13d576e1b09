"""Defines the diagnosis: the document in report.json, from which every output is made."""

from typing import Literal

import msgspec

from .base import Quote
from .causes import Cause

SCHEMA = 1

Verdict = Literal["hung", "stalled", "crashed", "healthy", "inconclusive"]
EndedBy = Literal["time-limit", "cancelled", "preempted", "interrupted", "finished"]
NOT_UNDERSTOOD = "error-not-understood"  # the rule whose finding counts as something found, whatever the verdict


class Location(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str = ""
    code: str = ""
    note: str = ""  # why this line matters, where that is not plain


class Route(msgspec.Struct, frozen=True):
    """Says what some ranks did at an `if` or loop in the user's code, such as leaving by a `return`."""

    who: str  # as in `Link`
    did: str  # "left by the `return` on line 38"
    ranks: tuple[int, ...] = ()


class Divergence(Location, frozen=True):
    """Locates the `if`, loop or handler at which the ranks took different paths."""

    routes: tuple[Route, ...] = ()
    depends_on: tuple[str, ...] = ()  # what its test reads, such as "the clock (`time.time`)"
    certain: bool = False  # False: it is the likeliest of the branches that the ranks could have diverged at


class ProcessRef(msgspec.Struct, frozen=True):
    host: str
    pid: int | None  # None where a log does not give it
    rank: int | None
    node: str = ""  # where its supervisor's name is not just the host's, since several may share one

    @property
    def key(self) -> tuple[str, int | None]:
        """Return the node name and pid that identify this process in the evidence."""
        return self.node or self.host, self.pid


class Link(msgspec.Struct, frozen=True):
    """Describes one edge of the wait-for graph, such as `ranks 1-2` waiting for `rank 0` in `all_reduce #97`."""

    waiter: str  # "ranks 1-2"
    target: str  # "rank 0"
    via: str  # "all_reduce #97"
    end: Literal["cycle", "dead-end", "may-move"] | None = None  # set where the chain stops
    fate: str = ""  # of a target that cannot release it, such as "is gone"


class Finding(msgspec.Struct):
    """Names one cause, with its evidence and fix. `ranks` and `processes` are the culprits, never the victims."""

    cause: Cause
    summary: str
    ranks: list[int] = []
    processes: list[ProcessRef] = []
    locations: list[Location] = []
    evidence: list[str] = []
    fix: str = ""
    chain: list[Link] = []
    quotes: list[Quote] = []
    rule: str = ""  # the id of the rule that found it
    diverged_at: Divergence | None = None
    is_nodes_fault: Literal["no", "if-it-recurs"] | None = None  # where its cause alone would suggest otherwise


class Position(msgspec.Struct):
    """Says what one thread, or several ranks on the same line, are doing, and at which line of the source."""

    who: str  # as in `Link`
    doing: str
    ranks: list[int] = []
    location: Location | None = None
    phase: str | None = None  # training, validation, checkpoint, or the name given to hangdog.phase()
    call: str | None = None  # the framework call behind the wait
    culprit: bool = False


class MergedStack(msgspec.Struct):
    who: str
    threads: int
    doing: str
    frames: list[Location]  # innermost first


class Action(msgspec.Struct):
    kind: str  # heal, rescue, restart, kill or give-up
    done: bool  # False: refused or failed
    text: str


class Assumed(msgspec.Struct, frozen=True):
    """States an assumption behind the verdict, such as that nobody outside the job sends it a signal."""

    kind: str  # a stable id, such as `active-thread`
    can_err: bool  # it rests on a search or a measurement, so the hang is only likely
    text: str


class Report(msgspec.Struct):
    schema: int
    verdict: Verdict
    findings: list[Finding] = []  # best first
    quiet_s: float | None = None
    step: int | None = None  # the last that any rank finished
    positions: list[Position] = []  # the culprits first
    stacks: list[MergedStack] = []
    assumptions: list[str] = []  # the texts of `assumed`
    unseen: list[str] = []  # what could not be looked at
    actions: list[Action] = []
    faulty_nodes: list[str] = []  # hosts to leave out of the next run
    suspect_nodes: list[str] = []  # hosts that count as faulty if the same happens there again
    likely_hung: bool = False  # of a stall: it would be `hung` but for a search or a measurement that can err
    way_out: str = ""  # of a stall: a part is stuck, and this says how the job may end or replace it by itself
    assumed: list[Assumed] = []  # those that can err first
    blind: str = ""  # the first of `unseen`, where that is a whole part of the job or its progress; it is told first
    time: float | None = None  # of the last look, in seconds since the epoch; a log has none
    job: str = ""  # of an incident: the scheduler's name for the job, or else its run folder's
    rank_count: int | None = None
    gpu_count: int | None = None  # that the job's processes were seen to use
    abort_in_s: float | None = None  # until the time-out of a pending collective
    unsaved_s: float | None = None  # of training since the job's own last checkpoint, or its start
    ended_by: EndedBy | None = None  # from a log; None where the job died, or the log does not say
    ending: str = ""  # the same as a sentence, with whether the job was still moving then
    checkpoint_step: int | None = None  # the last at which this attempt was seen to save its weights itself
    worked_s: float | None = None  # how long ago a thread that the job waits for showed work, if within the stall limit
