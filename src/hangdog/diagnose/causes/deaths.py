"""Why a process died, as far as its signal, the kernel's records and its growth can tell."""

import signal
from dataclasses import dataclass

from ...model.events import OomKill
from ...model.processes import Process
from ...model.units import duration, size
from ..job import JobIndex
from .base import MEMORY_FIX, SHARED_MEMORY_FIX


@dataclass(frozen=True)
class Death:
    evidence: tuple[str, ...] = ()
    fix: str | None = None
    resource: str | None = None  # that ran out


def why_it_died(job: JobIndex, process: Process) -> Death:
    code = process.exit.code if process.exit else None
    if code == -signal.SIGBUS:
        return Death(("a bus error is what writing to full shared memory gives",), SHARED_MEMORY_FIX, "shared memory")
    if code not in (None, -signal.SIGKILL):
        return Death()
    growth = _growth(job, process)
    kill = oom_kill(job, process)
    if kill is None:
        hint = "SIGKILL most often comes from the kernel's OOM killer, though none was recorded here"
        return Death((hint, *growth), "look for `Killed process` in `dmesg`; if it is there, use less memory.")
    limit = f", at the limit of {size(kill.limit)}" if kill.limit else ""
    return Death((f"the kernel recorded a kill for lack of memory{limit}", *growth), MEMORY_FIX, "memory")


def oom_kill(job: JobIndex, process: Process) -> OomKill | None:
    kills = (event for event in job.evidence.events if isinstance(event, OomKill))
    return next((kill for kill in kills if kill.pid in (None, process.pid) and kill.node in ("", process.node)), None)


def _growth(job: JobIndex, process: Process) -> tuple[str, ...]:
    for series in job.evidence.history:
        if series.metric == "rss" and (series.node, series.pid) == (process.node, process.pid):
            (start, first), (end, last) = series.points[0], max(series.points, key=lambda point: point[1])
            if last > first * 1.2:
                return (f"it had grown from {size(first)} to {size(last)} in {duration(end - start)}",)
    return ()
