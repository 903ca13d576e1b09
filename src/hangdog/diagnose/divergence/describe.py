"""Writes a divergence into a finding: the branch, the way that each rank went there, and the lines to look at."""

from collections.abc import Iterable

from msgspec.structs import asdict

from ... import libraries
from ...model.base import Frame
from ...model.branches import Basis
from ...model.collectives import Site
from ...model.processes import Process
from ...model.report import Divergence, Finding, Location, Route
from ..job import JobIndex
from ..wording.names import at, distinct, location, place, ranks_name
from . import Comparison
from .histories import Difference
from .suspects import Suspect, Suspicion

NOT_FOUND = "No branch in the source that was read shows where the ranks diverged."
_RIVAL = "the ranks could also have diverged here"

_READS: dict[Basis, str] = {
    "rank": "the rank",
    "clock": "each rank's own clock",
    "files": "the file system",
    "random": "a random draw",
    "keys": "the keys of each rank's own collection",
    "metric": "a metric that each rank may have its own of",
    "data": "each rank's own data",
}


def add_divergence(job: JobIndex, comparison: Comparison, finding: Finding) -> None:
    """Add to a finding the `if` or loop at which the ranks took different paths, or say that none was found."""
    suspect, known, set_up = comparison.at, finding.locations, _set_up(job, comparison)
    finding.evidence += _first_difference(comparison.difference)
    if suspect is None:
        has_source = any(source.branch for source in job.evidence.sources.values())
        is_open = len(comparison.groups) > 1 and finding.cause != "uneven-data"
        finding.evidence += [NOT_FOUND] if has_source and is_open else []
        governing = sorted(comparison.suspects[:2], key=lambda each: not each.governs_a_call)
        rivals = [location(job, each.frame, _RIVAL) for each in governing]
        seen = [location(job, each.frame, seen_way(each)) for each in comparison.suspects[:1] if each.is_seen]
        finding.locations = distinct([*known[:1], *seen, *set_up, *rivals[:1], *known[:2], *rivals, *known])
        return
    finding.diverged_at = divergence(job, comparison, suspect)
    raised = known[:1] if finding.cause == "rank-exception" else []
    calls = [line for call in suspect.decided[:1] for line in place(job, call.stack)]
    rivals = _rivals(job, comparison, suspect, finding.diverged_at.certain)
    lines = [
        *raised,
        location(job, suspect.frame),
        *rivals,
        *set_up,
        *(calls or known[:1]),
        *_exit(job, suspect),
        *known,
    ]
    finding.locations = distinct(lines)


def seen_way(suspect: Suspect) -> str:
    """Return a phrase for what the odd ranks did at an `if` or loop, such as `rank 1 skipped this branch once`."""
    route = _seen_routes(suspect)[0]
    return f"{route.who} {route.did}"


def divergence(job: JobIndex, comparison: Comparison, suspect: Suspect) -> Divergence:
    alone = all(each.grade > suspect.grade for each in comparison.suspects[1:])
    by_rank = suspect.grade is Suspicion.BY_THE_SOURCE and suspect.bases == ["rank"] and alone
    reads = (f"{_READS[each.basis]} (`{each.name}`)" for each in suspect.branch.inputs if each.basis in _READS)
    return Divergence(
        **asdict(location(job, suspect.frame)),
        routes=tuple(_seen_routes(suspect) if suspect.trace.takers else _inferred_routes(suspect)),
        depends_on=tuple(reads),
        certain=suspect.grade is Suspicion.SEEN_AT_THE_CALL
        or (suspect.is_seen and (alone or suspect.branch.is_loop))
        or (bool(suspect.exited) and alone)
        or suspect.in_both_arms
        or by_rank,
    )


def _rivals(job: JobIndex, comparison: Comparison, suspect: Suspect, certain: bool) -> list[Location]:
    """Return at most one other `if` or loop to show: one that sets what `suspect` tests, or could be the cause."""
    feeders = {(suspect.frame.file, line) for line in job.source(suspect.frame).fed_by}
    for each in comparison.suspects[1:]:
        if (each.frame.file, each.frame.line) in feeders:
            return [location(job, each.frame, f"this decides what line {suspect.frame.line} reads")]
        if not certain or each.grade <= max(suspect.grade, Suspicion.SEEN_UPSTREAM):
            return [location(job, each.frame, _RIVAL)]
    return []


def _exit(job: JobIndex, suspect: Suspect) -> list[Location]:
    frame = Frame(suspect.frame.file, suspect.branch.exit_line, suspect.frame.function)
    return [location(job, frame, "the early exit")] if suspect.branch.exit else []


def _set_up(job: JobIndex, comparison: Comparison) -> list[Location]:
    """Return the user's line that set up the framework feature, such as a callback, in which a rank waits."""
    calls = [call for group in comparison.groups if (call := libraries.call_on(group.stack)) and call.set_up_by]
    found = (
        location(job, Frame(key.rpartition(":")[0], int(key.rpartition(":")[2])), f"this sets up {call.name}")
        for call in calls
        for key, source in sorted(job.evidence.sources.items())
        if source.sets_up in call.set_up_by
    )
    return [*found][:1]


def _did(suspect: Suspect, entered: bool) -> str:
    branch = suspect.branch
    if branch.is_loop:
        return "went on in the loop" if entered else "left the loop"
    if branch.kind == "except":
        caught = "caught" if suspect.trace.takers or suspect.in_both_arms else "may have caught"
        return f"{caught} an exception here" if entered else "caught none"
    arm = "inside" if entered else "otherwise"
    stays_in_it = not suspect.trace.takers and any(side == arm for _, side in suspect.sides)
    if branch.exit and not (suspect.last_test or stays_in_it) and branch.side(branch.exit_line) == arm:
        is_sure = suspect.trace.takers or suspect.bases == ["rank"]
        return f"{'reached' if is_sure else 'may have reached'} the `{branch.exit}` on line {branch.exit_line}"
    return "took this branch" if entered else "took the `else`" if branch.otherwise else "skipped this branch"


def _route(processes: Iterable[Process], did: str) -> Route:
    processes = list(processes)
    ranks = tuple(sorted({rank for each in processes for rank in each.ranks}))
    return Route(ranks_name(processes) if ranks else "the job", did, ranks)


def _seen_routes(suspect: Suspect) -> list[Route]:
    trace, branch = suspect.trace, suspect.branch
    if branch.is_loop:
        did = ("ran out of batches first", "had more") if trace.ran_out else ("left the loop first", "went on")
        return [_route(trace.takers, did[0]), _route(trace.others, did[1])]
    often = {1: " once", 2: " twice"}.get(trace.times, "") if trace.others and not trace.steady else ""
    rest = _did(suspect, not trace.entered) if trace.steady else "never did"
    routes = [(trace.takers, _did(suspect, trace.entered) + often), (trace.others, rest)]
    return [_route(processes, did) for processes, did in routes if processes]


def _inferred_routes(suspect: Suspect) -> list[Route]:
    if suspect.exited:
        return [_route(suspect.exited, "exited under this branch")]
    return [_route(processes, _did(suspect, entered)) for entered, processes in suspect.inferred_ways.items()]


def _first_difference(difference: Difference | None) -> list[str]:
    if not difference:
        return []
    number, since = f"#{difference.number}", difference.paired_since
    if not since:
        return [f"Their collectives come from the same lines before {number}."]
    calls = " with ".join(f"{_site(site)} on {ranks_name(group.processes)}" for group, site in difference.calls)
    opening = (
        f"already differ at {number}, the oldest on record" if difference.is_oldest else f"first differ at {number}"
    )
    return [f"Their collectives {opening}, which paired {calls}. They were out of step for {since} more."]


def _site(site: Site) -> str:
    call = libraries.call_on(site.stack)
    return site.name + (f" (from {call.name})" if call else "") + at(site.stack)
