"""Defines what one supervisor last said of its part of the job, for `hangdog status` and the metrics."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec

from .notices import Notice
from .pace import CostlyLine, Part, Span, Split, costliest_lines, mean_split

State = Literal["starting", "running", "stalled", "hung", "restarting", "finished", "crashed", "killed", "stopped"]

MOST_DIFFERENCES = 32


class RankStatus(msgspec.Struct):
    rank: int | None
    pid: int
    steps: int = 0  # from the start of training, where that is known
    batches: int = 0  # that this process has taken
    rate: float | None = None  # steps a second, lately
    phase: str | None = None
    waiting: str | None = None  # from the last look, while the job is quiet
    time: Split = {}  # over all attempts, once it is published
    costliest: dict[Part, CostlyLine] = {}  # only until then


class Resume(msgspec.Struct):
    """One time that a training went on from a saved state, and how it differed from the run that it continued."""

    step: int
    exact: bool = True
    differences: list[str] = []
    stopped: bool = False  # a difference ended the job
    time: float = 0.0
    id: str = ""  # the same on all ranks


def merge_resumes(reports: Iterable[Resume]) -> list[Resume]:
    """Return one record for each resume, oldest first, with the differences that any rank or node has reported."""
    merged: dict[str, Resume] = {}
    for each in reports:
        resume = merged.setdefault(each.id, Resume(each.step, time=each.time, id=each.id))
        resume.differences = list(dict.fromkeys([*resume.differences, *each.differences]))[:MOST_DIFFERENCES]
        resume.exact, resume.stopped = not resume.differences, resume.stopped or each.stopped
    return sorted(merged.values(), key=lambda resume: resume.time)


class Status(msgspec.Struct):
    schema: int
    node: str
    pid: int  # the supervisor's
    time: float  # when this was written, by its own node's clock
    interval_s: float  # it is written at least this often while the supervisor lives
    state: State
    quiet_s: float = 0.0
    attempt: int = 0
    exit_status: int | None = None
    ranks: list[RankStatus] = []
    warnings: list[str] = []  # the text of each notice
    launch: str = ""  # the same on all nodes of one srun step, or the like
    nodes: Annotated[int, msgspec.Meta(ge=1)] = 1  # in that launch
    least_nodes: int | None = None  # with which it runs, if it is elastic
    machine: str = ""  # where `pid` means something: a boot and a pid namespace
    likely_hung: bool = False  # of the state `stalled`, as in a report
    has_way_out: bool = False  # likewise
    outages: list[tuple[float, float | None]] = []  # from the last progress before an incident to the first after
    resumes: list[Resume] = []  # also those of earlier runs whose status this one has replaced
    is_spare: bool = False  # it runs no part of the job, and stands by
    drill: str = ""  # the outcome of `--drill`, once it is known
    notices: list[Notice] = []  # that this node has found, whichever told them
    spent: Split = {}  # by its mean rank
    costliest: dict[Part, CostlyLine] = {}
    # Only the node with rank 0 has the next two. They go on from those of a run whose status this one has replaced.
    history: list[Span] = []
    restarts: list[float] = []  # the latest times at which an attempt ended and another was to follow

    @property
    def all_notices(self) -> list[Notice]:
        """Return the node's notices. A status from an earlier release has only their texts."""
        return self.notices or [Notice("warning", text, key=text, node=self.node) for text in self.warnings]

    @property
    def is_final(self) -> bool:
        return self.state in ("finished", "crashed", "killed", "stopped")


def time_spent(statuses: Sequence[Status]) -> tuple[Split, dict[Part, CostlyLine]]:
    """Return the seconds that the mean rank of these nodes has spent on each part, and the costliest line of each."""
    weighted = [status for status in statuses if status.spent for _ in range(len(status.ranks) or 1)]
    lines = (pair for status in weighted for pair in status.costliest.items())
    return mean_split([status.spent for status in weighted]), costliest_lines(lines, len(weighted))
