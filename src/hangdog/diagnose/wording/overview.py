"""Summarises where every rank and thread is, with like ranks merged so that it stays short at any size."""

from collections import defaultdict
from collections.abc import Iterator

from ... import libraries
from ...libraries import cpython, users
from ...model.base import Stack
from ...model.nodes import name_nodes
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding, MergedStack, Position, Report
from ...model.tasks import Owed
from ...model.threads import Results
from ..job import Actor, JobIndex
from ..proof.graph import Graph, Wait
from ..rules.calls import call_site
from .names import ending_text, location, process_name, ranks_name, thread_name

MOST_POSITIONS = 12
MOST_ON_THE_CHAIN = 4
MOST_STACKS = 40
MOST_PROCESSES_NAMED = 3
UNSEEN_ACTOR = (
    "The actor that is to run {} is not seen: it belongs to another job, or hangdog is not installed on its node."
)
NO_PROGRESS_SEEN = (
    "No step or batch of this job has been seen, so it may be at work: call `hangdog.progress()` in its loop."
)


def _activity(wait: Wait) -> str:
    plain = wait.kind in ("collective", "p2p", "rendezvous", "gpu", "running", "sleep", "stopped", "unknown")
    return wait.what if plain else f"waits for {wait.what}"


def positions(job: JobIndex, graph: Graph, finding: Finding | None) -> list[Position]:
    """Return the report's rows on what each rank is doing and where, plus the threads that `finding` says it awaits."""
    blamed = set(finding.ranks) if finding else set()
    alike: dict[object, list[Actor]] = defaultdict(list)
    for root in job.roots:
        wait, rank = graph.waits[root], root.process.rank
        site = cpython.since_its_start(call_site(root, wait))
        alike[root if rank is None else (_activity(wait), site, rank in blamed)].append(root)
    groups = sorted(alike.values(), key=lambda each: (each[0].process.rank not in blamed, _count(each)))
    found = _departed(job, blamed)
    found += [_position(job, graph, actors, actors[0].process.rank in blamed) for actors in groups[:MOST_POSITIONS]]
    return ((_on_the_chain(job, graph, finding, found) if finding else []) + found)[:MOST_POSITIONS]


def _count(actors: list[Actor]) -> int:
    return sum(1 + len(each.process.twins) for each in actors)


def _departed(job: JobIndex, blamed: set[int]) -> list[Position]:
    processes = ((rank, job.ranks.get(rank)) for rank in sorted(blamed)[:MOST_PROCESSES_NAMED])
    return [
        Position(f"rank {rank}", ending_text(p.exit), [rank], culprit=True) for rank, p in processes if p and p.exit
    ]


def _on_the_chain(job: JobIndex, graph: Graph, finding: Finding, shown: list[Position]) -> list[Position]:
    """Return report rows for the background threads and workers in a finding's chain of waits that are not `shown`."""
    named = {link.target for link in finding.chain} - {position.who for position in shown}
    culprits = {each.key for each in finding.processes}
    actors = (node for node in graph.waits if isinstance(node, Actor))
    side = [a for a in actors if not (a.is_main and a.process.rank is not None) and thread_name(job, a) in named]
    return [_position(job, graph, [a], (a.process.node, a.process.pid) in culprits) for a in side[:MOST_ON_THE_CHAIN]]


def _position(job: JobIndex, graph: Graph, actors: list[Actor], culprit: bool) -> Position:
    first = actors[0]
    wait = graph.waits[first]
    stack = call_site(first, wait)
    ranks = sorted(rank for each in actors if each.is_main for rank in each.process.ranks)
    own = cpython.since_its_start(stack)
    frame, call = next(iter(users(own) or (own if first in job.roots else ())), None), libraries.call_on(stack)
    return Position(
        who=name_ranks(ranks) if ranks else thread_name(job, first),
        doing=_activity(wait),
        ranks=ranks,
        location=location(job, frame) if frame else None,
        phase=libraries.phase_of(first.process, own) if first.is_main else None,
        call=call.name if call else None,
        culprit=culprit,
    )


def merged_stacks(job: JobIndex, graph: Graph, most: int | None = MOST_STACKS) -> list[MergedStack]:
    """Return the job's stacks with equal ones merged: those in the wait-for graph first, and idle ones last."""
    alike: dict[Stack, list[Actor]] = defaultdict(list)
    for process in job.now.processes:
        for actor in job.actors(process):
            if actor.thread.stack:
                alike[actor.thread.stack].append(actor)
    groups = sorted(alike.values(), key=lambda each: (each[0].is_inert, each[0] not in graph.waits, len(each)))
    return [
        MergedStack(
            who=_who(job, actors),
            threads=_count(actors),
            doing=_activity(graph.waits[actors[0]]) if actors[0] in graph.waits else "",
            frames=[location(job, frame) for frame in actors[0].thread.stack],
        )
        for actors in groups[:most]
    ]


def _who(job: JobIndex, actors: list[Actor]) -> str:
    if all(actor.is_main and actor.process.rank is not None for actor in actors):
        return ranks_name(actor.process for actor in actors)
    named = actors[:MOST_PROCESSES_NAMED]
    names = ", ".join(dict.fromkeys(thread_name(job, actor) for actor in named))
    return names + (f" and {len(actors) - len(named)} more" if len(actors) > len(named) else "")


def blind_spot(job: JobIndex, report: Report) -> str:
    """Return a warning that a part of the job, or all of its progress, cannot be seen, or "" if all can."""
    processes = job.now.processes
    if told := next((process.blind_spot for process in processes if process.blind_spot), ""):
        return told
    if owed := next(_owed_by_unseen_actors(job), None):
        return UNSEEN_ACTOR.format(owed.name or "an awaited call")
    counted = any(each.progress and each.progress.count for each in processes)
    is_a_guess = report.verdict == "stalled" and not (report.likely_hung or report.way_out or job.evidence.sampled_only)
    may_be_work = bool(report.findings) and report.findings[0].cause in ("busy-loop", "unknown")
    return NO_PROGRESS_SEEN if is_a_guess and may_be_work and not counted else ""


def _owed_by_unseen_actors(job: JobIndex) -> Iterator[Owed]:
    waits = (thread.subject(Results) for process in job.runners for thread in process.threads)
    return (each for wait in waits if wait for each in wait.owed if each.placed and each.actor not in job.by_actor)


def unseen(job: JobIndex, graph: Graph) -> list[str]:
    notes = list(job.now.gaps)
    if job.now.silent_nodes:
        notes.append(f"No answer from {name_nodes(job.now.silent_nodes)}: a silent node is never part of a proof.")
    if job.now.absent_nodes and len(job.now.launches) > 1:
        notes.append(f"The view is partial: {job.now.absent_nodes} of the job's nodes never reported.")
    involved = {id(node.process): node.process for node in graph.waits if isinstance(node, Actor)}.values()
    reasons = {
        "absent": "hangdog is not inside {}, so progress, exceptions and lock holders there were not seen.",
        "silent": "hangdog got no answer from inside {}, so other threads and lock holders there were not seen.",
        "exiting": "Python has ended in {}, so only the collectives that were queued by then were seen.",
    }
    for state, reason in reasons.items() if job.evidence.has_kernel_state else ():
        if lacking := [each for each in involved if _view_of(each) == state and not each.blind_spot]:
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            notes.append(reason.format(f"{process_name(job, lacking[0])} ({lacking[0].name}){more}"))
    return notes


def _view_of(process: Process) -> str:
    return "exiting" if process.exiting and process.memberships else process.probe
