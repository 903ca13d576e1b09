"""Where the job waits, when nothing that was seen explains it."""

from collections.abc import Iterator

from ...libraries import message_of
from ...libraries.base import Meaning
from ...model.events import Absent, Cancelled, Milestone, Step, TaskExit
from ...model.nodes import host_of, name_nodes
from ...model.ranks import name_ranks
from ...model.report import Link, ProcessRef
from ...model.units import duration
from ..names import at, place, process_name
from .base import MOST_PROCESSES, WHILE_IT_HANGS, Candidate, Tier, blame, quoting
from .scene import Scene


def peer_gone(scene: Scene) -> Iterator[Candidate]:
    """A rank's peer has gone, and only that rank tells of it."""
    for process, error in scene.bereft[:1]:
        job, silent = scene.job, scene.silent if scene.could_all_be_right else []
        summary = f"{name_ranks(silent) if silent else 'a rank'} went away, and nothing shows why"
        evidence = [f"{process_name(job, process)} is a victim: it raised {error.text}"]
        fix = "give `hangdog explain` the logs of all ranks, and that node's `dmesg -T`."
        found = blame(job, "rank-exited" if silent else "unknown", summary, [], place(job, error.stack), evidence, fix)
        found.ranks, found.quotes = silent, list(error.quotes)
        yield Candidate(Tier.CIRCUMSTANCE if silent else Tier.POSITION, found)


def ranks_unseen(scene: Scene) -> Iterator[Candidate]:
    """Ranks wait in a collective for others, of which nothing was seen."""
    if not scene.only_waits or not scene.could_all_be_right:
        return
    job, call, silent = scene.job, scene.calls[-1], scene.silent
    here, who, nodes = place(job, call.stack, depth=2), name_ranks(silent), job.now.silent_nodes
    if not silent:
        summary = f"{call.who} waited in {call.what}{at(call.stack)}, and nothing shows where the other ranks were"
        found = blame(job, "unknown", summary, [], here, ["a rank that waits is a victim"], WHILE_IT_HANGS)
        yield Candidate(Tier.POSITION, found)
        return
    summary = f"{call.who} cannot finish {call.what}{at(call.stack)} without {who}"
    evidence = [f"nothing shows where {who} stopped"]
    fix = f"collect the stacks of {who} and of the loader workers there: `hangdog attach PID` on that node."
    if nodes:
        evidence.append(f"{name_nodes(nodes)} does not answer: it is down, frozen or unwatched")
        fix = "check that the node is up. If it is, `hangdog attach PID` there shows where its ranks are."
    found = blame(job, "unknown", summary, [job.ranks[r] for r in silent if r in job.ranks], here, evidence, fix)
    found.processes += [ProcessRef(host_of(node), None, None) for node in nodes[:MOST_PROCESSES]]
    found.ranks, found.chain = silent, [Link(call.who, who, call.what, "may-move")]
    yield Candidate(Tier.POSITION, found)


def all_in_one_call(scene: Scene) -> Iterator[Candidate]:
    if scene.in_one_call:
        job, call = scene.job, min(scene.calls, key=lambda each: each.wait.operation.seq if each.wait.operation else 0)
        summary = f"all ranks are in {call.what}{at(call.stack)}, and it does not finish"
        if scene.senders_ran_ahead:
            summary = f"{call.what}{at(call.stack)} does not reach {call.who}, though the others have sent their part"
        fix = scene.next_step(
            "check that every rank passes the same `src` or `dst`, and then the network between them."
        )
        here = place(job, call.stack, depth=2)
        yield Candidate(Tier.POSITION, blame(job, "unknown", summary, [], here, ["no rank is missing from it"], fix))


def gave_up(scene: Scene) -> Iterator[Candidate]:
    """A process raised because its wait ran out, and nothing shows what kept the other side."""
    job = scene.job
    for process, error in [pair for pair in scene.ending.victims if not message_of(pair[1], Meaning.RELAYED)][:1]:
        summary = (
            f"{process_name(job, process)} gave up waiting{at(error.stack)}, and nothing shows what kept the other side"
        )
        found = blame(job, "unknown", summary, [], place(job, error.stack), [f"it raised {error.text}"], WHILE_IT_HANGS)
        found.quotes = list(error.quotes)
        yield Candidate(Tier.POSITION, found)


def nothing_shown(scene: Scene) -> Iterator[Candidate]:
    """The last resort: what little is known of a job that is not known to be well."""
    evidence, ending = scene.job.evidence, scene.ending
    if not evidence.is_partial:
        if scene.stopped:
            summary, fix = "nothing shows what the job waits for", "collect stacks with `py-spy dump --pid PID`."
            yield Candidate(Tier.POSITION, quoting("unknown", summary, [], [summary], fix))
        return
    last = [event for event in evidence.events if isinstance(event, Step | Milestone)][-1:]
    ends = [event for event in evidence.events if isinstance(event, Cancelled | TaskExit)]
    quiet = duration(evidence.quiet_s or 0)
    if ending.finished and evidence.overdue and ends:
        summary = f"the job said that it was done, and was still there {quiet} later"
        yield Candidate(Tier.POSITION, quoting("exit-blocked", summary, [*last, *ends], [summary], WHILE_IT_HANGS))
    elif ending.failed and not ending.cancelled:
        summary = "the job was ended or failed, and the log does not say why"
        fix = "give `hangdog explain` every node's log, and `dmesg -T`."
        yield Candidate(Tier.POSITION, quoting("unknown", summary, ends, [], fix))
    elif ending.failed or not ending.finished:
        summary = (
            f"the log shows no step for {quiet}, and no reason" if evidence.overdue else "the log shows no failure"
        )
        found = quoting("unknown", summary, [*last, *ends], [], WHILE_IT_HANGS)
        found.quotes += [quote for _, error in ending.victims[:1] for quote in error.quotes]
        yield Candidate(Tier.POSITION, found)


def named_absent(scene: Scene) -> Iterator[Candidate]:
    if told := scene.events(Absent):
        ranks = {rank for each in told for rank in each.ranks}
        summary = f"{name_ranks(ranks)} did not come to a call that the others made"
        evidence = [f"torch itself names {name_ranks(ranks)}"]
        yield Candidate(Tier.POSITION, quoting("unknown", summary, told, evidence, WHILE_IT_HANGS, ranks))
