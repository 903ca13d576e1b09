"""Names the shape at the end of the chain of waits. One module per family of causes."""

from collections import defaultdict

from ...model.ranks import name_ranks
from ...model.report import Finding, Link
from ..job import Actor, JobIndex
from ..names import distinct, place
from ..proof.graph import Graph, Wait
from . import departure, gpu_waits, latecomers, mismatch, network, rendezvous, silence
from .trail import explain_rank

MOST_FINDINGS = 5
MOST_RANKS_TRACED = 64


def findings(job: JobIndex, graph: Graph, roots: list[Actor]) -> list[Finding]:
    """Blame goes to the ranks that hold up the others while not waiting for them."""
    reached = graph.beyond(roots)
    awaited = {node.rank for node in reached if isinstance(node, Wait) and node.rank is not None}
    in_step = [root for root in job.roots if graph.waits[root].kind in ("collective", "p2p", "rendezvous", "gpu")]
    waiting, involved = set(in_step), set(reached)
    if roots[0] in graph.stuck:
        involved &= graph.stuck
        awaited = {node.rank for node in involved if isinstance(node, Wait) and node.rank is not None}
    in_step = [root for root in in_step if root in involved]
    apart = [root for root in job.roots if root in involved and root not in waiting and _was_seen(root)]
    apart.sort(key=lambda root: root.process.rank not in awaited)

    departed = [process for rank in sorted(awaited) if (process := job.ranks.get(rank)) and process.exit]
    found = departure.findings(job, departed, in_step)
    found += _merged([explain_rank(job, graph, root) for root in apart[:MOST_RANKS_TRACED]])
    if found and found[0].cause == "exit-blocked" and awaited.intersection(found[0].ranks):
        found.insert(0, departure.finished_early(job, found[0], in_step))
    if joining := rendezvous.finding(job, graph, in_step):
        found.insert(len(found) if found and found[0].cause != "unknown" else 0, joining)
    if roots[0] not in graph.stuck and job.evidence.origin != "logs":
        if unmet := latecomers.finding(job, [root for root in in_step if graph.waits[root].kind == "rendezvous"]):
            return [unmet, *(each for each in found if each.cause not in ("unknown", unmet.cause))][:MOST_FINDINGS]
        # Ranks behind a dead link stop in whatever calls they had reached, which looks like a mismatch.
        if cut := network.finding(job, graph, in_step, awaited):
            return [cut, *(each for each in found if each.cause != "unknown")][:MOST_FINDINGS]
    if not found:
        found = [silence.finding(job, graph, in_step, awaited) or mismatch.finding(job, graph, in_step)]
    else:
        for finding in found:
            _add_victims(job, graph, finding, in_step)
    found = gpu_waits.weigh(job, graph, found)
    return sorted(found, key=lambda finding: finding.cause == "unknown")[:MOST_FINDINGS]


def _was_seen(root: Actor) -> bool:
    return bool(root.thread.state or root.thread.stack)


def _merged(scored: list[tuple[int, Finding]]) -> list[Finding]:
    """Ranks with the same trouble at the same line make one finding."""
    merged: dict[object, Finding] = {}
    widened = set()
    for _, finding in sorted(scored, key=lambda pair: -pair[0]):
        key = (finding.cause, *finding.locations[:1])
        first = merged.setdefault(key, finding)
        if first is not finding:
            widened.add(key)
            first.ranks = sorted({*first.ranks, *finding.ranks})
            first.processes += [each for each in finding.processes if each not in first.processes]
    for finding in (merged[key] for key in widened):
        if len(finding.ranks) > 1:
            finding.evidence.append(f"It is the same on {name_ranks(finding.ranks)}.")
    return list(merged.values())


def _add_victims(job: JobIndex, graph: Graph, finding: Finding, in_step: list[Actor]) -> None:
    blamed, by_wait = set(finding.ranks), defaultdict(list)
    for root in in_step:
        if root.process.rank not in blamed:
            by_wait[graph.waits[root].what].append(root)
    if not blamed:
        return
    linked = {link.waiter for link in finding.chain}
    for what, victims in sorted(by_wait.items(), key=lambda pair: -len(pair[1]))[:3]:
        who = name_ranks(each.process.rank for each in victims if each.process.rank is not None)
        if who not in linked:
            finding.chain.insert(0, Link(who, name_ranks(blamed), what))
        finding.locations = distinct(finding.locations + place(job, victims[0].thread.stack, f"{who} waiting"))
