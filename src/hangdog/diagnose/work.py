"""Whose work is the job's: that of the threads which its roots wait for, and never a heartbeat's or a monitor's."""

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
    """The threads whose work the job may be waiting for, each with its latest. None in a job that is stuck."""
    working = any(thread.work for process in job.now.processes for thread in process.threads)
    if not working or any(root in graph.stuck for root in job.roots):
        return {}
    signs = _signs(job, graph)
    return {actor: min(own, key=lambda each: each.age_s) for actor, own in signs.items() if own}


def _signs(job: JobIndex, graph: Graph) -> dict[Actor, list[Work]]:
    """The less sure it is that the job waits for a thread, the fewer of its signs count."""
    sure = _owed_by(graph, job.roots)
    found = {actor: list(actor.thread.work) for actor in sure}
    for actor in (each for each in graph.beyond(job.roots) if isinstance(each, Actor) and each not in found):
        is_routine = _naps(actor) or actor.role is not None  # a library's own thread keeps its own log
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or not is_routine]
    for actor in (each for poller in sure if _naps(poller) for each in _helpers(job, poller) if not found.get(each)):
        found[actor] = [each for each in actor.thread.work if each.sign == "bar" or _moves_data(actor, each)]
    return found


def _owed_by(graph: Graph, roots: list[Actor]) -> list[Actor]:
    """The roots, and whoever is expected to release them, directly or not."""
    found: dict[Node, None] = dict.fromkeys(roots)
    pending = list(found)
    for node in pending:
        fresh = [owner for owner in graph.waits[node].owners if owner not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return [node for node in pending if isinstance(node, Actor)]


def _naps(actor: Actor) -> bool:
    """Whether it sleeps until a timer, as a monitor does between its lines and a poller between its checks."""
    call = actor.thread.syscall
    return call is not None and (call.kind == "sleep" or bool(call.timed))


def _helpers(job: JobIndex, poller: Actor) -> list[Actor]:
    """The threads that one which polls may be polling for. No edge leads to them."""
    processes = (poller.process, *job.descendants(poller.process))
    return [each for process in processes for each in job.active(process) if each.role is None]


def _moves_data(actor: Actor, work: Work) -> bool:
    return work.sign != "output" and not _naps(actor)
