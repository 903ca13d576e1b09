"""What every family of causes needs to write a finding."""

import re
from collections.abc import Iterable, Sequence

from ...libraries import is_users
from ...model.causes import Cause
from ...model.events import Event
from ...model.processes import Error, Process
from ...model.report import Finding, Location
from ..job import JobIndex
from ..names import distinct, place, reference, sentence

MOST_PROCESSES = 64
MOST_QUOTES = 8

WHILE_IT_HANGS = "run `hangdog attach PID` on each node while it hangs, or start the job with `hangdog run`."
SHARED_MEMORY_FIX = (
    "give /dev/shm more room (`docker run --shm-size=8g`, or a memory-backed emptyDir), or put less in it: fewer "
    "workers, a lower `prefetch_factor`, smaller batches."
)
MEMORY_FIX = (
    "ask for more memory, or use less: fewer workers, a lower `prefetch_factor`, and numpy arrays instead of long "
    "Python lists in the dataset, which each forked worker ends up copying."
)
_RESOURCES = (
    (
        "descriptors",
        r"Too many open files|received 0 items of ancdata",
        "raise `ulimit -n`, or call `torch.multiprocessing.set_sharing_strategy('file_system')`, and keep no "
        "references to past batches.",
    ),
    ("shared memory", r"(?i)shared memory|/dev/shm|</torch_|\bshm\b|Bus error", SHARED_MEMORY_FIX),
    (
        "GPU memory",
        r"CUDA out of memory|CUDA error: out of memory",
        "use a smaller batch, gradient checkpointing or mixed precision.",
    ),
    ("memory", r"MemoryError|Cannot allocate memory|can't allocate memory", MEMORY_FIX),
    ("disk space", r"No space left on device|Disk quota exceeded", "free some space, or write somewhere larger."),
)


def exhausted(error: Error) -> tuple[str, str] | None:
    """The resource that an exception says has run out, and what to do about it."""
    text = f"{error.type}: {error.message}"
    return next(((name, fix) for name, pattern, fix in _RESOURCES if re.search(pattern, text)), None)


def blame(
    job: JobIndex,
    cause: Cause,
    summary: str,
    culprits: Sequence[Process],
    locations: Iterable[Location],
    evidence: Iterable[str | None],
    fix: str,
) -> Finding:
    quotes = (
        quote
        for process in culprits[:MOST_QUOTES]
        for part in (*process.errors, process.exit, *process.memberships, *process.threads)
        if part
        for quote in part.quotes
    )
    locations = distinct(locations)
    if culprits and not any(is_users(each.file) for each in locations):  # as in a rank that a framework spawned
        locations = distinct(locations + place(job, culprits[0].origin, "started here"))
    return Finding(
        cause=cause,
        summary=sentence(summary),
        ranks=sorted({rank for process in culprits if (rank := job.rank_of(process)) is not None}),
        processes=[reference(job, process) for process in culprits[:MOST_PROCESSES]],
        locations=locations,
        evidence=[sentence(line) for line in evidence if line],
        fix=fix,
        quotes=list(dict.fromkeys(quotes))[:MOST_QUOTES],
    )


def quoting(
    job: JobIndex, cause: Cause, summary: str, events: Sequence[Event], evidence: Iterable[str | None], fix: str
) -> Finding:
    """A finding that rests on events rather than on processes."""
    found = blame(job, cause, summary, [], [], evidence, fix)
    found.quotes = list(dict.fromkeys(quote for event in events for quote in event.quotes[:2]))[:MOST_QUOTES]
    return found
