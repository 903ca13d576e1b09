"""Puts a parting into a finding: the branch, the ways that ranks went there, and the lines to look at."""

from collections.abc import Iterable

from msgspec.structs import asdict

from ... import libraries
from ...model.base import Frame
from ...model.branches import Basis, Branch
from ...model.collectives import Site
from ...model.processes import Process
from ...model.report import Divergence, Finding, Location, Route
from ..job import JobIndex
from ..wording.names import at, distinct, location, place, ranks_name
from . import Parting
from .histories import Difference
from .suspects import Suspect, Suspicion

NOT_FOUND = "No branch in the source that was read shows where the ranks parted."
_RIVAL = "this could also have parted them"

_READS: dict[Basis, str] = {
    "rank": "the rank",
    "clock": "each rank's own clock",
    "files": "the file system",
    "random": "a random draw",
    "keys": "the keys of each rank's own collection",
    "metric": "a metric that each rank may have its own of",
    "data": "each rank's own data",
}


def tell_parting(job: JobIndex, parting: Parting, finding: Finding) -> None:
    """For a finding that the ranks have parted."""
    fork, known, set_up = parting.at, finding.locations, _set_up(job, parting)
    finding.evidence += _first_difference(parting.difference)
    if fork is None:
        has_source = any(source.branch for source in job.evidence.sources.values())
        finding.evidence += [NOT_FOUND] if has_source and len(parting.parties) > 1 else []
        rivals = [location(job, each.frame, _RIVAL) for each in parting.suspects[:2]]
        finding.locations = distinct([*known[:1], *set_up, *rivals[:1], *known[:2], *rivals, *known])
        return
    finding.diverged_at = divergence(job, parting, fork)
    raised = known[:1] if finding.cause == "rank-exception" else []
    calls = [line for call in fork.decided[:1] for line in place(job, call.stack)]
    rivals = _rivals(job, parting, fork, finding.diverged_at.certain)
    lines = [*raised, location(job, fork.frame), *rivals, *set_up, *(calls or known[:1]), *_exit(job, fork), *known]
    finding.locations = distinct(lines)


def seen_way(suspect: Suspect) -> str:
    """`rank 1 went past it once`"""
    route = _seen_routes(suspect)[0]
    return f"{route.who} {route.did}"


def divergence(job: JobIndex, parting: Parting, fork: Suspect) -> Divergence:
    alone = all(each.grade > fork.grade for each in parting.suspects[1:])
    by_rank = fork.grade is Suspicion.BY_THE_SOURCE and fork.bases == ["rank"] and alone
    reads = (f"{_READS[each.basis]} (`{each.name}`)" for each in fork.branch.inputs if each.basis in _READS)
    return Divergence(
        **asdict(location(job, fork.frame)),
        routes=tuple(_seen_routes(fork) if fork.trace.takers else _inferred_routes(fork)),
        depends_on=tuple(reads),
        certain=fork.grade is Suspicion.SEEN_AT_THE_CALL
        or (fork.is_seen and (alone or fork.branch.is_loop))
        or fork.in_both_arms
        or by_rank,
    )


def _rivals(job: JobIndex, parting: Parting, fork: Suspect, certain: bool) -> list[Location]:
    """The next suspect that is worth a look: one that sets what the first reads, or that may be the one instead."""
    feeders = {(fork.frame.file, line) for line in job.source(fork.frame).fed_by}
    for each in parting.suspects[1:]:
        if (each.frame.file, each.frame.line) in feeders:
            return [location(job, each.frame, f"this decides what line {fork.frame.line} reads")]
        if not certain or each.grade <= max(fork.grade, Suspicion.SEEN_UPSTREAM):
            return [location(job, each.frame, _RIVAL)]
    return []


def _exit(job: JobIndex, fork: Suspect) -> list[Location]:
    frame = Frame(fork.frame.file, fork.branch.exit_line, fork.frame.function)
    return [location(job, frame, "the way out")] if fork.branch.exit else []


def _set_up(job: JobIndex, parting: Parting) -> list[Location]:
    """The user's line that set up the framework's feature which a rank waits in."""
    calls = [call for party in parting.parties if (call := libraries.call_on(party.stack)) and call.set_up_by]
    found = (
        location(job, Frame(key.rpartition(":")[0], int(key.rpartition(":")[2])), f"this sets up {call.name}")
        for call in calls
        for key, source in sorted(job.evidence.sources.items())
        if source.sets_up in call.set_up_by
    )
    return [*found][:1]


def _did(branch: Branch, entered: bool) -> str:
    if branch.is_loop:
        return "went on in the loop" if entered else "left the loop"
    if branch.kind == "except":
        return "caught an exception here" if entered else "caught none"
    if branch.exit and branch.side(branch.exit_line) == ("inside" if entered else "otherwise"):
        return f"took the way to the `{branch.exit}` on line {branch.exit_line}"
    return "went into it" if entered else "took the `else`" if branch.otherwise else "went past it"


def _route(processes: Iterable[Process], did: str) -> Route:
    processes = list(processes)
    ranks = tuple(sorted({rank for each in processes for rank in each.ranks}))
    return Route(ranks_name(processes) if ranks else "the job", did, ranks)


def _seen_routes(fork: Suspect) -> list[Route]:
    trace, branch = fork.trace, fork.branch
    if branch.is_loop:
        return [_route(trace.takers, "ran out of batches first"), _route(trace.others, "had more")]
    often = {1: " once", 2: " twice"}.get(trace.times, "") if not trace.steady else ""
    rest = _did(branch, not trace.entered) if trace.steady else "never did"
    routes = [(trace.takers, _did(branch, trace.entered) + often), (trace.others, rest)]
    return [_route(processes, did) for processes, did in routes if processes]


def _inferred_routes(fork: Suspect) -> list[Route]:
    return [_route(processes, _did(fork.branch, entered)) for entered, processes in fork.inferred_ways.items()]


def _first_difference(difference: Difference | None) -> list[str]:
    if not difference:
        return []
    number, since = f"#{difference.number}", difference.paired_since
    if not since:
        return [f"Their collectives come from the same lines up to {number}."]
    calls = " with ".join(f"{_site(site)} on {ranks_name(party.processes)}" for party, site in difference.calls)
    opening = (
        f"already differ at {number}, the oldest on record" if difference.is_oldest else f"first differ at {number}"
    )
    return [f"Their collectives {opening}, which paired {calls}. They were out of step for {since} more."]


def _site(site: Site) -> str:
    call = libraries.call_on(site.stack)
    return site.name + (f" (from {call.name})" if call else "") + at(site.stack)
