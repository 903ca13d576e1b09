"""Trims the evidence of a node that only waits for the others, in a job too large to read whole.

Most of any node is idle loader workers and library threads. They can matter only if a wait that could end up in a
proof leads to them, so a node that has such a wait leaves out nothing. Its digest lets the leader skip it altogether.
"""

import hashlib
from collections.abc import Collection

from msgspec.structs import replace

from ..libraries import gloo, role_of
from ..libraries.base import Role
from ..model.digests import EVERYONE, Digest, RankDigest
from ..model.evidence import Evidence
from ..model.gpus import load_of
from ..model.processes import Process
from ..model.threads import Thread
from .job import Actor, JobIndex
from .proof.graph import Graph, Wait
from .proof.releasers import COMMUNICATE, Could, Releasers, is_parked
from .proof.still_world import obstacles
from .proof.verdict import who_could_interrupt
from .proof.waits import build_graph

_BETWEEN_RANKS = ("collective", "p2p", "rendezvous")


def trim_evidence(evidence: Evidence) -> tuple[Evidence, Digest]:
    """Return one node's snapshot without idle threads and workers, and a summary to compare it with other nodes'."""
    job = JobIndex(_without_other_nodes(evidence))
    answers = _not_ruled_out(job)
    graph = build_graph(job, two_looks=False, also=[actor for actor, _ in answers])
    ranks = [root for root in job.roots if root.process.rank is not None]
    digest = _demands(job, graph)
    only_waits = all(graph.waits[root].kind in _BETWEEN_RANKS and not root.process.handles_children for root in ranks)
    settled = all(graph.waits[each].may_move_because or graph.waits[each].kind == "child" for each, _ in answers)
    if not (ranks and only_waits and settled):
        return evidence, digest
    moving = [each for each in obstacles(job, two_looks=False) if each.actor and not _carries_collectives(each.actor)]
    processes = _without_idle(job, {each.actor for each in moving})
    left_out = _hash(_left_out(job, processes))
    if not digest.whole_groups and not evidence.events and not any(map(_has_failed, job.now.processes)):
        others = sorted({f"{actor.role} {answer}" for actor, answer in answers})
        beside = others, sorted({each.guess.name for each in moving}), job.now.gaps
        digest.ranks = tuple(_rank_digest(job, root, graph.waits[root], beside) for root in ranks)
        digest.trace = _hash([left_out, *(_trace(root) for root in ranks)])
    # Of ranks that are alike, only the first keeps its history.
    firsts = {each.likeness: each.rank for each in reversed(digest.ranks)}
    alike = {each.rank for each in digest.ranks}.difference(firsts.values())
    shared = (replace(_without_history(each) if each.rank in alike else each, left_out=left_out) for each in processes)
    return replace(evidence, snapshots=(replace(evidence.snapshots[-1], processes=tuple(shared)),)), digest


def _carries_collectives(actor: Actor) -> bool:
    """Return whether a thread is Gloo's native worker, whose wait can be judged only with every node's data."""
    return actor.thread.native and actor.role is Role.COMMUNICATION and gloo.owns_thread(actor.thread)


def _without_idle(job: JobIndex, moving: Collection[Actor | None]) -> list[Process]:
    """Return the node's processes without idle workers and idle library threads, except the threads in `moving`."""
    kept = (each for each in job.now.processes if not _is_idle(job, each) or any(a in moving for a in job.actors(each)))
    return [_bare(job, process, moving) for process in kept]


def _left_out(job: JobIndex, kept: list[Process]) -> list[tuple[int, int | None]]:
    """Return (tid, activity counter) for each thread not in `kept`, to tell later whether it has run.

    The counter is context switches or, for a thread that polls, bytes of I/O.
    """
    shared = {thread.tid for process in kept for thread in process.threads}
    threads = [thread for process in job.now.processes for thread in process.threads if thread.tid not in shared]
    threads.sort(key=lambda thread: thread.tid)
    return [
        (each.tid, each.switches if _sleeps_for_good(each) else each.io_bytes if each.stack else None)
        for each in threads
    ]


def _sleeps_for_good(thread: Thread) -> bool:
    return thread.syscall is not None and thread.syscall.kind != "poll" and thread.syscall.timed is False


def _without_other_nodes(evidence: Evidence) -> Evidence:
    """Return the evidence with its groups cut to this node's ranks, since following all ranks takes too long."""
    look = evidence.snapshots[-1]
    ranks = tuple(process.rank for process in look.processes if process.rank is not None)
    groups = {key: replace(group, ranks=ranks) for key, group in look.groups.items()}
    return replace(evidence, snapshots=(replace(look, groups=groups),))


def _not_ruled_out(job: JobIndex) -> list[tuple[Actor, Could]]:
    """Return the threads, bar ranks' main ones, that might issue a collective or kill a process, with how surely."""
    releasers = Releasers(job, two_looks=False)
    side = (each for process in job.ranks.values() for each in job.active(process) if not each.is_main)
    others = (
        pair
        for pair in who_could_interrupt(job, releasers)
        if not (pair[0].is_main and pair[0].process.rank is not None)
    )
    answers = [*others, *((each, releasers.could(each, COMMUNICATE)) for each in side)]
    return [(who, why) for who, why in answers if why is not Could.NO]


def _demands(job: JobIndex, graph: Graph) -> Digest:
    """Return a summary of the process groups in which this node waits, and which of them need every member's data."""
    memberships = [each for process in job.now.processes for each in process.memberships]
    waits = (wait for node, wait in graph.waits.items() if isinstance(node, Actor) and wait.kind in _BETWEEN_RANKS)
    whole = {wait.group or EVERYONE for wait in waits if not (wait.operation and wait.operation.seq)}
    whole.update(each.group for each in memberships if any(operation.p2p for operation in each.pending))
    if any(map(_has_a_slow_link, job.now.processes)):  # only the other nodes' sockets say whose address that is
        whole.add(EVERYONE)
    return Digest(busy_groups=tuple({each.group for each in memberships if each.pending}), whole_groups=tuple(whole))


def _has_a_slow_link(process: Process) -> bool:
    return any(each.unsent or each.retries for each in (process.descriptors or {}).values())


def _has_failed(process: Process) -> bool:
    ended_badly = process.exit is not None and (process.rank is not None or process.exit.code != 0)
    return ended_badly or any(error.kind != "logged" for error in process.errors)


def _rank_digest(job: JobIndex, root: Actor, wait: Wait, beside: object) -> RankDigest:
    process, progress = root.process, root.process.progress
    pending = [(each.group, op) for each in process.memberships for op in each.pending]
    likeness = (
        (wait.what, wait.group, wait.may_move_because, wait.guesses, [gap for gap, _ in wait.gaps], root.thread.stack),
        [(group, op.seq, op.name, op.sizes, op.stack, op.novel, op.timed_out) for group, op in pending],
        progress and (progress.steps, progress.phase, [replace(each, startup_s=0.0) for each in progress.loaders]),
        [
            (load_of(gpu), gpu.fault, gpu.uncorrected_ecc, gpu.silent)
            for gpu in job.now.gpus
            if gpu.uuid in process.gpus
        ],
        ([(error.type, error.steps) for error in process.errors], process.alarm, beside),
        root.thread.reach and (root.thread.reach.interrupts, root.thread.reach.nearby_complete),
        [each.history and each.history.lately for each in process.memberships],
    )
    issued = tuple((each.group, each.issued if each.recorded else None) for each in process.memberships)
    return RankDigest(process.rank or 0, _hash(likeness), issued)


def _trace(root: Actor) -> object:
    thread, process = root.thread, root.process
    counts = process.progress and process.progress.steps, [each.issued for each in process.memberships]
    return thread.stack, thread.state == "R" or thread.switches, counts, [each.tid for each in process.threads]


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


def _is_idle(job: JobIndex, process: Process) -> bool:
    if process.rank is not None or process.exit or process.errors or job.children(process):
        return False
    return all(map(is_parked, job.active(process)))


def _without_history(process: Process) -> Process:
    """Return a rank without its past collectives and its counts of `if`s taken, for when a like rank keeps them."""
    return replace(process, ways={}, memberships=tuple(replace(each, history=None) for each in process.memberships))


def _bare(job: JobIndex, process: Process, moving: Collection[Actor | None]) -> Process:
    if process.rank is None:
        return process
    side = (each for each in job.actors(process) if not each.is_first)
    busy = [each.thread for each in side if each in moving or not (each.is_inert or is_parked(each))]
    # Gloo's threads are read only for whether any of them moves bytes.
    carriers = [thread for thread in process.threads if gloo.owns_thread(thread) and thread.tid != process.pid]
    # One that runs callbacks stands for all: the first to time out, if any is at work.
    carriers.sort(key=lambda each: (role_of(process, each) is not Role.COMMUNICATION, *_by_deadline(each)))
    moved = [replace(first, io_bytes=sum(thread.io_bytes or 0 for thread in carriers)) for first in carriers[:1]]
    threads = (*filter(None, [process.main]), *(thread for thread in busy if thread not in carriers), *moved)
    kept = {fd: each for fd, each in (process.descriptors or {}).items() if each.kind == "tcp" or each.is_timer}
    return replace(process, threads=threads, descriptors=process.descriptors and kept)


def _by_deadline(thread: Thread) -> tuple[bool, int]:
    return _sleeps_for_good(thread), thread.time_left_s or 0
