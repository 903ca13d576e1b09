"""Defines what a rule returns: candidates, each a finding with a tier and with what it explains."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from ...libraries import is_users
from ...model.causes import Cause
from ...model.events import Event
from ...model.processes import Process
from ...model.report import Finding, Location
from ..job import JobIndex
from ..wording.names import distinct, place, reference, sentence

MOST_PROCESSES = 64
MOST_QUOTES = 8


class Tier(IntEnum):
    """How strong the evidence for a diagnosis is, from a hardware fault down to a mere stack, strongest first."""

    HARDWARE = auto()  # the driver reports a fault
    STATED = auto()  # a library's own message names the cause
    FAILURE = auto()  # something that the whole job needs was seen to fail: a rank, a node, a link
    DEAD_END = auto()  # a rank's waits end in a shape that explains itself, such as a cycle of locks
    FAULT = auto()  # they end beside a fault that was seen, such as a worker's death
    LIKELY = auto()  # they end at something that would explain the quiet, such as a running thread
    POSSIBLE = auto()  # they end at something that healthy jobs do too, such as a sleep in a loop
    # These three are told only where nothing better is.
    DISAGREEMENT = auto()  # the ranks have diverged, and only a comparison tells which is wrong
    CIRCUMSTANCE = auto()  # no wait leads to it, but it would stop a job
    POSITION = auto()  # only where the job waits
    # And this one only beside another.
    ASIDE = auto()  # a fault that nothing else accounts for


@dataclass(frozen=True)
class Candidate:
    """A diagnosis that one rule proposes, with its strength and the stuck threads or errors that it accounts for."""

    tier: Tier
    finding: Finding
    about: Hashable = None  # the candidate is dropped once a better one has explained this
    explains: tuple[Hashable, ...] = ()  # besides what it is about
    guesses: int = 0  # edges on its path that lead to a possible releaser rather than to an owner

    @property
    def order(self) -> tuple[Tier, int]:
        return self.tier, self.guesses


def blame(
    job: JobIndex,
    cause: Cause,
    summary: str,
    culprits: Sequence[Process],
    locations: Iterable[Location],
    evidence: Iterable[str | None],
    fix: str,
) -> Finding:
    """Return a finding that blames these processes, with the log lines that mention them."""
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
        ranks=sorted({rank for each in culprits for rank in (job.rank_of(each), *each.twins) if rank is not None}),
        processes=[reference(job, process) for process in culprits[:MOST_PROCESSES]],
        locations=locations,
        evidence=[sentence(line) for line in evidence if line],
        fix=fix,
        quotes=list(dict.fromkeys(quotes))[:MOST_QUOTES],
    )


def from_events(
    cause: Cause,
    summary: str,
    events: Sequence[Event],
    evidence: Iterable[str | None],
    fix: str,
    ranks: Iterable[int | None] = (),
) -> Finding:
    """Return a finding that quotes these events, for when no process is known to blame."""
    return Finding(
        cause=cause,
        summary=sentence(summary),
        ranks=sorted({rank for rank in ranks if rank is not None}),
        evidence=[sentence(line) for line in evidence if line],
        fix=fix,
        quotes=list(dict.fromkeys(quote for event in events for quote in event.quotes[:2]))[:MOST_QUOTES],
    )
