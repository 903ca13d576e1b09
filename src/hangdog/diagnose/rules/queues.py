"""Work that was handed to a queue or a pool, and that its living workers will never finish."""

from ...libraries import cpython, library_top
from ..job import Actor
from ..wording.names import at, place, thread_name
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule


@PathRule
def task_never_done(path: WaitPath) -> PathEnd | None:
    """A wait in a queue's `join()`, while those who take from it wait for more."""
    job = path.job
    if not path.stuck or not _is_in_a_queues(path.actor, "join"):
        return None
    others = [each for each in path.wait.possible_releasers if isinstance(each, Actor) and each.thread.stack]
    if not others or not all(_is_in_a_queues(each, "get") for each in others):
        return None
    summary = f"{path.who} joins a queue{at(path.stack)} whose consumers are idle, so an item was never marked as done"
    caught = [error for each in others for error in each.process.errors if error.kind == "logged"][-1:]
    evidence = [f"{thread_name(job, others[0])} waits for the next item", *(f"{e.text} was caught" for e in caught)]
    locations = [line for error in caught for line in place(job, error.stack, "raised here")]
    locations += place(job, others[0].thread.stack, "takes the items") + path.here()
    fix = "call `task_done()` in a `finally`, so that an item which fails or is skipped counts too."
    processes = list({id(each.process): each.process for each in others}.values())
    return PathEnd(Tier.FAULT, blame(job, "producer-gone", summary, processes, locations, evidence, fix))


def _is_in_a_queues(actor: Actor, method: str) -> bool:
    inside = library_top(actor.thread.stack)
    return any(each.function == method and (each in cpython.QUEUE or each in cpython.PROCESS_QUEUE) for each in inside)


@PathRule
def starved_pool(path: WaitPath) -> PathEnd | None:
    """Each thread of an executor waits for a future that no thread has taken up."""
    job, graph, name = path.job, path.context.graph, path.actor.thread.name.rpartition("_")[0]
    if not path.stuck or not cpython.THREAD_POOL.on(path.stack) or path.actor.process.errors:
        return None
    pool = [each for each in job.actors(path.actor.process) if each.thread.name.rpartition("_")[0] == name]
    waits = [graph.waits.get(each) for each in pool]
    if not name or not all(wait and wait.resource == "future" and not wait.owners for wait in waits):
        return None
    summary = f"the tasks of a thread pool wait for other tasks{at(path.stack)}, and no thread is free to run those"
    why = f"each of the threads of {name} ({len(pool)}) waits for a future that has not started"
    fix = "do not wait in a task for another task of the same pool: give the inner ones a pool of their own."
    return PathEnd(Tier.FAULT, path.blame("lock-cycle", summary, [why], fix))
