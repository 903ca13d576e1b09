"""What a node that is only waiting for the others can leave out of its evidence, in a job too large to read whole.

Most of any node is idle loader workers and library threads. They can matter only if a wait that could end up in a
proof leads to them, so a node that has such a wait leaves out nothing.
"""

from msgspec.structs import replace

from ..model.evidence import Evidence
from ..model.processes import Process
from .job import JobIndex
from .proof.releasers import COMMUNICATE, INTERRUPT, Could, Releasers, is_parked
from .proof.waits import build_graph

_NEEDS = (COMMUNICATE, INTERRUPT)


def essentials(evidence: Evidence) -> Evidence:
    """`evidence` is one look at one node."""
    job = JobIndex(evidence)
    if not _only_waits_for_others(job):
        return evidence
    processes = tuple(_bare(job, process) for process in job.now.processes if not _is_idle(job, process))
    return replace(evidence, snapshots=(replace(job.now, processes=processes),))


def _only_waits_for_others(job: JobIndex) -> bool:
    ranks = [root for root in job.roots if root.process.rank is not None]
    releasers = Releasers(job, two_looks=False)
    side = (each for root in ranks for each in job.active(root.process)[1:])
    able = [each for each in side if any(isinstance(releasers.could(each, need), Could) for need in _NEEDS)]
    graph = build_graph(job, two_looks=False, also=able)
    return (
        bool(ranks)
        and all(graph.waits[root].kind in ("collective", "p2p", "rendezvous") for root in ranks)
        and not any(root.process.handles_children for root in ranks)
        and all(graph.waits[each].may_move_because for each in able)
    )


def _is_idle(job: JobIndex, process: Process) -> bool:
    if process.rank is not None or process.exit or process.errors or job.children(process):
        return False
    return all(map(is_parked, job.active(process)))


def _bare(job: JobIndex, process: Process) -> Process:
    if process.rank is None:
        return process
    busy = [a.thread for a in job.actors(process)[1:] if a.thread.state == "R" or not (a.is_inert or is_parked(a))]
    # Gloo's threads are read only for whether any of them moves bytes.
    gloo = [thread for thread in process.threads if "gloo" in thread.name and thread.tid != process.pid]
    moved = [replace(first, io_bytes=sum(thread.io_bytes or 0 for thread in gloo)) for first in gloo[:1]]
    threads = (*filter(None, [process.main]), *(thread for thread in busy if thread not in gloo), *moved)
    sockets = process.descriptors and {fd: each for fd, each in process.descriptors.items() if each.kind == "tcp"}
    return replace(process, threads=threads, descriptors=sockets)
