"""Adds to a chosen finding what the rest of the job was doing. It never changes a cause or the order."""

from collections import defaultdict

from ...model.base import Quote
from ...model.ranks import name_ranks
from ...model.report import Finding, Link, ProcessRef
from ..divergence.branches import compared
from ..divergence.describe import add_divergence
from ..divergence.fixes import fix_at
from ..divergence.skipped_code import add_skipped_code
from ..divergence.suspects import Suspicion
from ..job import Actor
from ..proof.graph import Wait
from ..rules.base import MOST_QUOTES, Candidate, Tier
from ..rules.calls import MOST_CALLS_SHOWN, RanksAtCall
from ..rules.context import RuleContext
from .names import distinct, place, ranks_name, sentence, thread_name

MOST_VICTIMS_SHOWN = 3
_NOT_OF_THE_CODE = ("network-unreachable", "gpu-fault", "process-stopped")
TIMED_OUT = "The job stayed like this until the time-out of a process group aborted it."


def with_details(context: RuleContext, candidate: Candidate) -> Finding:
    """Return the candidate's finding, with the ranks that wait for its culprits and the log lines that show them."""
    finding = candidate.finding
    if candidate.tier is not Tier.ASIDE:
        add_others = _add_calls if candidate.tier is Tier.DISAGREEMENT and context.calls_mismatch else _add_victims
        add_others(context, finding)
        _add_divergence(context, candidate)
        _add_idle_gpu(context, finding)
        _add_test(context, finding)
        finding.quotes = list(dict.fromkeys([*finding.quotes[: MOST_QUOTES - 2], *_supporting_quotes(context)]))[
            :MOST_QUOTES
        ]
    if candidate.tier is not Tier.ASIDE and context.ending.remains is not None:
        finding.evidence.append(TIMED_OUT)
    if "ranks-invented" in context.job.now.gap_kinds:
        finding.ranks, finding.processes = [], [ProcessRef(each.host, each.pid, None) for each in finding.processes]
    return finding


def _add_victims(context: RuleContext, finding: Finding) -> None:
    blamed, by_wait = set(finding.ranks), defaultdict(list)
    if not blamed or any(root.process.rank in blamed for root in context.waiting):
        return
    for root in context.waiting:
        by_wait[context.graph.waits[root].what].append(root)
    linked = {link.waiter for link in finding.chain}
    for what, victims in sorted(by_wait.items(), key=lambda pair: -len(pair[1]))[:MOST_VICTIMS_SHOWN]:
        who = ranks_name(each.process for each in victims)
        if who not in linked:
            finding.chain.insert(0, Link(who, name_ranks(blamed), what))
        finding.locations = distinct(finding.locations + place(context.job, victims[0].thread.stack, f"{who} waiting"))


def _add_divergence(context: RuleContext, candidate: Candidate) -> None:
    """Add to a finding the `if` or loop where the ranks diverged, with its fix, or else one that skipped code."""
    job, finding = context.job, candidate.finding
    if finding.cause in _NOT_OF_THE_CODE or (finding.cause == "rank-exited" and job.now.silent_nodes):
        return
    has_branches = any(source.branch for source in job.evidence.sources.values())
    if len(job.ranks) > 1 and (
        candidate.tier is Tier.DISAGREEMENT or (has_branches and _have_diverged(context, finding))
    ):
        comparison = context.comparison
        add_divergence(job, comparison, finding)
        by_the_data = finding.cause == "uneven-data" and comparison.at and comparison.at.branch.is_loop
        if comparison.at and finding.cause not in ("rank-exception", "rendezvous-incomplete") and not by_the_data:
            finding.fix = fix_at(comparison.at, [group.representative for group in comparison.groups]) or finding.fix
    elif has_branches:
        add_skipped_code(
            job, finding, compared(context.comparison.groups) or [each for each in job.now.processes if each.ways]
        )


def _have_diverged(context: RuleContext, finding: Finding) -> bool:
    """Return whether a finding's cause is that ranks took different paths in the code, and not that one failed."""
    if finding.cause == "rendezvous-incomplete":  # The missing ranks may wait in a collective instead.
        return bool(context.comparison.at) and len(context.waiting) == len(context.job.ranks) > len(context.joining)
    if finding.cause == "rank-exception":  # Collectives that paired up wrongly give one rank another's data.
        at = context.comparison.at
        return bool(at and at.separates(first=True) and at.grade <= Suspicion.BY_THE_SOURCE)
    if finding.cause == "busy-loop":  # One rank may go round for ever as it is kept out of the others' work.
        at = context.comparison.at
        inside = [call for call, side in at.sides if side == "inside"] if at and at.bases == ["rank"] else []
        is_open = bool(at and at.is_between and at.is_shared and at.grade <= Suspicion.BY_THE_SOURCE)
        return is_open and bool(inside) and all(each.processes[0].rank not in finding.ranks for each in inside)
    if finding.cause != "rank-exited":
        return finding.cause in ("collective-mismatch", "uneven-data")
    gone = (context.job.ranks[rank] for rank in finding.ranks[:1] if rank in context.job.ranks)
    at = context.comparison.at
    by_exit = at is not None and (at.branch.exit == "exit" or bool(at.exited))
    return by_exit or all(each.is_done for each in gone if each.exit)


def _add_test(context: RuleContext, finding: Finding) -> None:
    """Add to a finding the name of the test that a culprit is running, or else of any running test."""
    job = context.job
    culprits = [process for each in finding.processes if (process := job.processes.get(each.key))]
    near = (each for process in culprits[:1] for each in (process, *job.ancestors(process)))
    if test := next((each.test for each in (*near, *job.now.processes) if each.test and not each.exit), None):
        finding.evidence.insert(0, f"It is in the test `{test}`.")


def _add_idle_gpu(context: RuleContext, finding: Finding) -> None:
    culprits = (process for each in finding.processes if (process := context.job.processes.get(each.key)))
    idle = [device for process in culprits for device in context.devices_of(process) if device.load == "idle"]
    told = any(device.name in line for device in idle[:1] for line in finding.evidence)
    if idle and not told and any(device.load == "spinning" for device in context.devices):
        finding.evidence.append(sentence(f"{idle[0].name} is idle while others spin, waiting for it"))


def _add_calls(context: RuleContext, finding: Finding) -> None:
    """Add to a finding the calls that the ranks wait in, and who waits for whom."""
    shown = context.calls[:MOST_CALLS_SHOWN]
    finding.locations = distinct(
        finding.locations + [line for each in shown for line in place(context.job, each.stack)]
    )
    call_of = {root.process.rank: each for each in context.calls for root in each.roots}
    links = [link for each in reversed(shown) for link in _links(context, each, call_of)]
    finding.chain = links[:-1] + [Link(last.waiter, last.target, last.via, "cycle") for last in links[-1:]]
    if not context.proved and context.waiting[0].process.probe == "answered":
        finding.evidence += _what_could_wake(context)


def _links(context: RuleContext, call: RanksAtCall, call_of: dict[int | None, RanksAtCall]) -> list[Link]:
    awaited: dict[RanksAtCall | None, set[int]] = defaultdict(set)
    gates = (gate for root in call.roots for gate in context.graph.waits[root].owners[:1] if isinstance(gate, Wait))
    for gate in dict.fromkeys(gates):
        for arrival in [gate] if gate.rank is not None else gate.owners:
            if isinstance(arrival, Wait) and arrival.rank is not None:
                awaited[call_of.get(arrival.rank)].add(arrival.rank)
    return [Link(call.who, at.who if at else name_ranks(ranks), call.name) for at, ranks in list(awaited.items())[:2]]


def _what_could_wake(context: RuleContext) -> list[str]:
    for node in context.graph.beyond(context.waiting):
        if isinstance(node, Actor) and (why := context.graph.waits[node].may_move_because):
            why = why if node.is_main else "it could join the collective in its rank's place"
            return [f"Not proved, as {thread_name(context.job, node)} could still move: {why}."]
    return []


def _supporting_quotes(context: RuleContext) -> list[Quote]:
    """Return one log line to quote for each distinct call and stack that the ranks wait in."""
    quotes: dict[object, Quote] = {}
    for root in context.job.roots:
        wait = context.graph.waits[root]
        if told := (wait.operation.quotes[:1] if wait.operation else ()) or root.thread.quotes[-1:]:
            quotes.setdefault((wait.what, wait.operation and wait.operation.sizes, root.thread.stack), told[0])
    return list(quotes.values())
