"""Decides whose work counts as the job's: that of threads which the training awaits, and never a monitor's."""

from ..model.threads import Work, WorkSign
from .job import Actor, JobIndex
from .proof.graph import Graph, Node

SIGNS: dict[WorkSign, str] = {
    "bar": "its progress bar advances",
    "output": "its output advances",
    "writing": "a file that it writes keeps growing",
    "reading": "it keeps reading further into its input",
}


def awaited(job: JobIndex, graph: Graph) -> dict[Actor, Work]:
    """Return the awaited threads that show activity, such as a growing file, each with its latest. Empty in a hang."""
    working = any(thread.work for process in job.now.processes for thread in process.threads)
    if not working or any(root in graph.stuck for root in job.roots):
        return {}
    signs = _signs(job, graph)
    return {actor: min(own, key=lambda each: each.age_s) for actor, own in signs.items() if own}


def _signs(job: JobIndex, graph: Graph) -> dict[Actor, list[Work]]:
    """Map each thread that training may be waiting for to its recent activity, such as a progress bar or file I/O.

    The less sure it is that a thread is awaited, the fewer kinds of activity count.
    """
    sure = _owed_by(graph, job.roots)
    found = {actor: list(actor.thread.work) for actor in sure}
    for actor in (each for each in graph.beyond(job.roots) if isinstance(each, Actor) and each not in found):
        is_routine = _naps(actor) or actor.role is not None  # a library's own thread keeps its own log
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or not is_routine]
    for actor in (each for poller in sure if _naps(poller) for each in _helpers(job, poller) if not found.get(each)):
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or _moves_data(actor, each)]
    return found


def _owed_by(graph: Graph, roots: list[Actor]) -> list[Actor]:
    """Return the threads `roots`, and every thread that they are known to wait for, directly or not."""
    found: dict[Node, None] = dict.fromkeys(roots)
    pending = list(found)
    for node in pending:
        fresh = [owner for owner in graph.waits[node].owners if owner not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return [node for node in pending if isinstance(node, Actor)]


def _naps(actor: Actor) -> bool:
    """Return whether a thread sleeps until a timer, as a monitor or a poller does between its checks."""
    call = actor.thread.syscall
    return call is not None and (call.kind == "sleep" or bool(call.timed))


def _helpers(job: JobIndex, poller: Actor) -> list[Actor]:
    """Return the threads that a polling thread may be waiting for: the user's, in its process and its descendants."""
    processes = (poller.process, *job.descendants(poller.process))
    return [each for process in processes for each in job.active(process) if each.role is None]


def _moves_data(actor: Actor, work: Work) -> bool:
    return work.sign != "output" and not _naps(actor)
