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
    """Return the threads whose work the job may be waiting for, each with its latest sign. A stuck job has none."""
    working = any(thread.work for process in job.now.processes for thread in process.threads)
    if not working or any(root in graph.stuck for root in job.roots):
        return {}
    signs = _signs(job, graph)
    return {actor: min(own, key=lambda each: each.age_s) for actor, own in signs.items() if own}


def _signs(job: JobIndex, graph: Graph) -> dict[Actor, list[Work]]:
    """Return each awaited thread's signs of work. The less sure it is that it is awaited, the fewer count."""
    sure = _owed_by(graph, job.roots)
    found = {actor: list(actor.thread.work) for actor in sure}
    for actor in (each for each in graph.beyond(job.roots) if isinstance(each, Actor) and each not in found):
        is_routine = _naps(actor) or actor.role is not None  # a library's own thread keeps its own log
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or not is_routine]
    for actor in (each for poller in sure if _naps(poller) for each in _helpers(job, poller) if not found.get(each)):
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or _moves_data(actor, each)]
    return found


def _owed_by(graph: Graph, roots: list[Actor]) -> list[Actor]:
    """Return these training threads, and all threads that are known to have to release them, directly or not."""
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
    """Return the threads that a polling thread may be waiting for. The graph has no edge to them."""
    processes = (poller.process, *job.descendants(poller.process))
    return [each for process in processes for each in job.active(process) if each.role is None]


def _moves_data(actor: Actor, work: Work) -> bool:
    return work.sign != "output" and not _naps(actor)
