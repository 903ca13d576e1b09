"""Every rank is in a collective, and they are not the same one. Which rank is wrong is a judgement.

The first test that separates the ranks decides: one raised, one ran out of data, one's call is under a
condition on the rank, one is in the minority, one broke its own habit. Otherwise all are named.
"""

from collections import defaultdict
from dataclasses import dataclass

from ... import libraries
from ...libraries import users
from ...model.base import Frame, Stack
from ...model.processes import Error, Process
from ...model.ranks import name_ranks
from ...model.report import Finding, Link
from ..frames import find, short
from ..job import Actor, JobIndex
from ..names import at, distinct, error_text, place, process_name, thread_name
from ..proof.graph import Graph, Wait
from . import uneven
from .base import blame

RECENT_S = 60
MOST_CAMPS_SHOWN = 4
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")  # on every rank


@dataclass
class Camp:
    """Ranks that wait in the same call at the same place."""

    wait: Wait
    stack: Stack
    roots: list[Actor]

    @property
    def who(self) -> str:
        return name_ranks(root.process.rank for root in self.roots if root.process.rank is not None)

    @property
    def name(self) -> str:
        peers_differ = self.wait.kind == "p2p" and len(self.roots) > 1
        return self.wait.what.partition(" to ")[0].partition(" from ")[0] if peers_differ else self.wait.what

    @property
    def what(self) -> str:
        call = libraries.call_on(self.stack)
        return f"{self.name} (from {call.name})" if call else self.name

    @property
    def processes(self) -> list[Process]:
        return [root.process for root in self.roots]


def call_site(root: Actor, wait: Wait) -> Stack:
    """Where the call was made, which for asynchronous work is not where the thread has stopped."""
    recorded = wait.operation.stack if wait.operation else ()
    return recorded if users(recorded) else root.thread.stack or recorded


def camps_of(graph: Graph, roots: list[Actor]) -> list[Camp]:
    camps: dict[object, Camp] = {}
    for root in roots:
        wait = graph.waits[root]
        stack, operation = call_site(root, wait), wait.operation
        call = (operation.name, operation.sizes if operation.name in _SAME_SIZE else "") if operation else wait.what
        camps.setdefault((call, stack), Camp(wait, stack, [])).roots.append(root)
    # Ties go by rank, not by the order in which the processes were found.
    return sorted(camps.values(), key=lambda camp: (len(camp.roots), min(each.rank or 0 for each in camp.processes)))


def finding(job: JobIndex, graph: Graph, roots: list[Actor]) -> Finding:
    camps = camps_of(graph, roots)
    processes = [root.process for root in roots]
    found = _swallowed(job, processes) or uneven.finding(job, processes) or _by_position(job, camps)
    found.chain = _links(graph, camps)
    shown = camps[:MOST_CAMPS_SHOWN]
    found.locations = distinct(found.locations + [each for camp in shown for each in place(job, camp.stack)])
    found.quotes += [
        quote
        for camp in shown
        if camp.wait.operation
        for quote in camp.wait.operation.quotes[:1]
        if quote not in found.quotes
    ]
    if roots[0] not in graph.stuck and job.evidence.origin == "run":
        found.evidence += _what_could_wake(job, graph, roots)
    return found


def _swallowed(job: JobIndex, processes: list[Process]) -> Finding | None:
    raised = [(process, error) for process in processes if (error := _recent_error(job, process))]
    if not raised or len(raised) == len(processes):
        return None
    process, error = raised[0]
    culprits = [each for each, _ in raised]
    who = name_ranks(each.rank for each in culprits if each.rank is not None)
    summary = f"{who} raised {error_text(error)}{at(error.stack)}, and fell out of step with the other ranks"
    fate = "it is still in the handler" if error.kind == "handling" else "it was caught, and the rank carried on"
    when = "" if error.steps is None else f" after step {error.steps}"
    evidence = [f"{process_name(job, process)} raised it{when}; {fate}", "no other rank raised it"]
    fix = (
        "mend the exception, and let it end the job; or have all ranks agree, by an all_reduce of a flag, to skip "
        "together."
    )
    return blame(
        job, "rank-exception", summary, culprits, place(job, error.stack, "raised here", depth=3), evidence, fix
    )


def _recent_error(job: JobIndex, process: Process) -> Error | None:
    if not process.errors:
        return None
    progress = process.progress
    since = job.now.time - (job.evidence.quiet_s or 0) - RECENT_S
    # A rank that skips one batch pairs up with the others' next one, and the gap shows only at the end of the pass.
    training = [loader for loader in progress.loaders if loader.training] if progress else []
    window = training[-1].served if training and uneven.is_over(training[-1]) else 1
    for error in reversed(process.errors):
        steps_ago = progress.steps - error.steps if progress and error.steps is not None else 0
        fresh = steps_ago <= window and (steps_ago > 0 or error.time >= since or error.kind == "handling")
        if fresh and error.kind not in ("thread", "future", "feeder") and users(error.stack):
            return error
    return None


def rank_condition(job: JobIndex, stack: Stack) -> Frame | None:
    for frame in users(stack):
        if line := job.source(frame).rank_condition:
            return Frame(frame.file, line, frame.function)
    return None


def _by_position(job: JobIndex, camps: list[Camp]) -> Finding:
    guarded = _separating(camps, [_own_condition(job, camp, camps) is not None for camp in camps])
    if not guarded and (early := _left_early(job, camps)):
        return early
    fewest = _separating(camps, [len(camp.roots) == len(camps[0].roots) for camp in camps])
    novel = _separating(camps, [bool(camp.wait.operation and camp.wait.operation.novel) for camp in camps])
    culprits = guarded or fewest or novel or camps
    first = culprits[0]
    rest = [camp for camp in camps if camp not in culprits] or camps[1:]
    reason = "nothing shows which of them is wrong"
    if guarded and (condition := _own_condition(job, first, camps)):
        reason = f"the call on {first.who} is under a condition on the rank, at {short(condition)}"
    elif fewest or novel:
        reason = (
            f"{first.who} {'is' if len(first.roots) == 1 else 'are'} in the minority"
            if fewest
            else f"{first.who} had never made this call at this point before"
        )
    summary = f"{first.who} {_waits(first)} in {first.what}{at(first.stack)}"
    if rest:
        summary += f", while {rest[-1].who} {_waits(rest[-1])} in {rest[-1].what}{at(rest[-1].stack)}"
    else:
        summary += ", and no rank makes the matching call"
    locations = [each for camp in culprits[:2] for each in place(job, camp.stack, depth=2 if len(culprits) == 1 else 1)]
    processes = [process for camp in culprits for process in camp.processes]
    return blame(
        job,
        "collective-mismatch",
        summary,
        processes,
        locations,
        [reason, _sizes(first, rest)],
        _fix(first, rest, bool(guarded)),
    )


def _own_condition(job: JobIndex, camp: Camp, camps: list[Camp]) -> Frame | None:
    """Conditions above the place where the stacks part are shared, and say nothing."""
    shared = (
        set.intersection(*(set(users(each.stack)) for each in camps[:MOST_CAMPS_SHOWN])) if len(camps) > 1 else set()
    )
    return rank_condition(job, tuple(frame for frame in camp.stack if frame not in shared))


def _separating(camps: list[Camp], marks: list[bool]) -> list[Camp]:
    return [] if all(marks) else [camp for camp, mark in zip(camps, marks, strict=True) if mark]


def _waits(camp: Camp) -> str:
    return "waits" if len(camp.roots) == 1 else "wait"


def _left_early(job: JobIndex, camps: list[Camp]) -> Finding | None:
    looping = next((camp for camp in reversed(camps) if _in_backward(camp)), None)
    if looping is None or any(root.process.progress and root.process.progress.loaders for root in looping.roots):
        return None
    early = [camp for camp in camps if uneven.left_a_loop(job, camp.stack, looping.stack)]
    if not early:
        return None
    summary = f"{early[0].who} left the training loop while {looping.who} still had a batch to train on"
    evidence = [f"{early[0].who} is past the loop{at(early[0].stack)}, and {looping.who} inside it{at(looping.stack)}"]
    processes = [process for camp in early for process in camp.processes]
    return blame(job, "uneven-data", summary, processes, place(job, early[0].stack), evidence, uneven.FIX)


def _in_backward(camp: Camp) -> bool:
    return any(frame.function == "backward" and "torch/" in frame.file for frame in camp.stack[:4])


def _sizes(first: Camp, rest: list[Camp]) -> str | None:
    mine, theirs = first.wait.operation, rest[-1].wait.operation if rest else None
    if mine and theirs and mine.name == theirs.name and mine.sizes != theirs.sizes:
        return f"its input is {mine.sizes} on {first.who}, and {theirs.sizes} on {rest[-1].who}"
    return None


def _fix(first: Camp, rest: list[Camp], guarded: bool) -> str:
    call = libraries.call_on(first.stack)
    if call and call.fix:
        return call.fix
    if find(first.stack[:6], "torch/nn/parallel/distributed.py"):
        return (
            "on one rank, call the unwrapped `model.module`: the DDP wrapper's forward broadcasts buffers to all ranks."
        )
    if any("torch/distributed/checkpoint/" in f.file or "torch/distributed/fsdp/" in f.file for f in first.stack):
        return "a sharded model gathers from all ranks: make this call on every rank, and write the result on one."
    if first.wait.kind == "p2p" and all(camp.wait.kind == "p2p" for camp in rest):
        return (
            "pair each send with a receive that is ready for it: alternate their order by rank, or use "
            "`batch_isend_irecv`."
        )
    if guarded:
        return "make the call on every rank, and keep only the printing or saving under the condition."
    if any(map(_in_backward, rest)) and not _in_backward(first):
        return (
            f"{first.who} skipped the gradient all-reduce. Run backward on every rank at every step, and pass "
            "`find_unused_parameters=True` to DDP if some parameters can go without a gradient."
        )
    return "make every rank issue the same collectives, with the same sizes, on the same groups, in the same order."


def _links(graph: Graph, camps: list[Camp]) -> list[Link]:
    camp_of = {root.process.rank: index for index, camp in enumerate(camps) for root in camp.roots}
    links = []
    for camp in camps[:MOST_CAMPS_SHOWN][::-1]:
        awaited: dict[int | None, set[int]] = defaultdict(set)
        gates = {gate for root in camp.roots for gate in graph.waits[root].owners[:1] if isinstance(gate, Wait)}
        for gate in gates:
            for arrival in [gate] if gate.rank is not None else gate.owners:
                if isinstance(arrival, Wait) and arrival.rank is not None:
                    awaited[camp_of.get(arrival.rank)].add(arrival.rank)
        for index, ranks in list(awaited.items())[:2]:
            links.append(Link(camp.who, name_ranks(ranks) if index is None else camps[index].who, camp.name))
    if links:
        last = links.pop()
        links.append(Link(last.waiter, last.target, last.via, "cycle"))
    return links


def _what_could_wake(job: JobIndex, graph: Graph, roots: list[Actor]) -> list[str]:
    for node in graph.beyond(roots):
        if isinstance(node, Actor) and graph.waits[node].may_move_because:
            why = (
                graph.waits[node].may_move_because
                if node.is_main
                else "it could join the collective in its rank's place"
            )
            return [f"Not proved, as {thread_name(job, node)} could still move: {why}."]
    return []
