"""Reads a DataLoader's wait for the worker that owes the next batch. If that worker is idle, the batch is lost."""

from ....libraries import cpython, library_top
from ....libraries.torch_data import AWAITS_BATCH, NEXT_BATCH, awaits_work, is_loader_worker
from ....model.processes import Process
from ....model.threads import Fetch
from ...job import Actor, JobIndex
from ..graph import Blocked, Wait
from ..releasers import Need, Releasers

_SEND_WORK = Need(lambda reach: bool(reach.semaphores))  # to put into any queue between processes takes one


def is_fetching(actor: Actor) -> bool:
    """Return whether the thread waits for a DataLoader's next batch."""
    inside = library_top(actor.thread.stack)
    return bool(AWAITS_BATCH.on(inside) or (len(inside) > 1 and NEXT_BATCH.on(inside) and inside[0].function == "wait"))


def owing_workers(job: JobIndex, actor: Actor) -> list[Process]:
    """Return the DataLoader workers from which a thread awaits its next batch, or all of them if that is unknown."""
    if fetch := actor.thread.subject(Fetch):
        return [worker for pid in fetch.owing if (worker := job.processes.get((actor.process.node, pid)))]
    return [each for each in job.descendants(actor.process) if is_loader_worker(each)]


def read(job: JobIndex, releasers: Releasers, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    if actor.is_main and awaits_work(thread.stack):
        return _idle_worker(job, releasers, actor)
    if not is_fetching(actor):
        return None
    if cpython.RESOURCE_SHARER.on(thread.stack):  # asking some worker for a batch's memory
        senders = [
            job.main(each) for each in job.descendants(actor.process) if is_loader_worker(each) and not each.exit
        ]
        return Wait("loader", "a batch from its loader", senders, may_move_because="a worker may yet answer")
    if (call and call.kind == "read") or not cpython.is_polling(thread.stack):  # such as half a message in the pipe
        return None
    return _for_a_batch(job, actor)


def _for_a_batch(job: JobIndex, actor: Actor) -> Wait:
    fetch, workers = actor.thread.subject(Fetch), owing_workers(job, actor)
    what = f"batch {fetch.batch + 1} from its loader" if fetch else "a batch from its loader"
    wait = Blocked("loader", what, retries=True)
    busy = [each for worker in workers for each in job.active(worker) if each.is_main or _is_feeder(each)]
    mains = [job.main(worker) for worker in workers if not worker.exit]
    wait.owners = busy or mains
    pinning = job.by_ident(actor.process, fetch.pin_thread) if fetch else None
    if pinning and not awaits_work(pinning.thread.stack):
        wait.owners = [pinning, *busy]
    wait.possible_releasers = [each for each in mains if each not in wait.owners]  # it may yet be sent work
    wait.may_move_because = _why_it_may_give_up(job, actor, fetch, pinning) or _what_is_under_way(job, workers, pinning)
    if not wait.owners:
        wait.may_move_because = wait.may_move_because or "no worker was seen that owes it"
    return wait


def _why_it_may_give_up(job: JobIndex, actor: Actor, fetch: Fetch | None, pinning: Actor | None) -> str | None:
    if not fetch:
        return "the loader may have a time-out"
    if not any(frame.function == "_get_data" for frame in library_top(actor.thread.stack)):
        return "the job's own code decides how often the loader tries again"
    if fetch.timed:
        return "the loader has a time-out"
    if not all((worker := job.processes.get((actor.process.node, pid))) and not worker.exit for pid in fetch.workers):
        return "the loader will notice that a worker has died"
    return "the loader will notice that its pin-memory thread has died" if fetch.pin_thread and not pinning else None


def _what_is_under_way(job: JobIndex, workers: list[Process], pinning: Actor | None) -> str | None:
    if pinning and awaits_work(pinning.thread.stack) and not _did_nothing(job, pinning):
        return "its pin-memory thread has moved"
    # A Python thread whose stack was not read may be the feeder.
    senders = (each for worker in workers for each in job.actors(worker)[1:] if not each.thread.native)
    sending = (not each.thread.stack or (_is_feeder(each) and not _did_nothing(job, each)) for each in senders)
    return "a batch may be on its way" if any(sending) else None


def _is_feeder(actor: Actor) -> bool:
    thread = actor.thread
    return bool(cpython.QUEUE_FEEDER.on(thread.stack) or cpython.PROCESS_QUEUE.on(thread.origin[:3]))


def _did_nothing(job: JobIndex, actor: Actor) -> bool:
    earlier = job.earlier(actor)
    return earlier is None or earlier.thread.io_bytes == actor.thread.io_bytes


def _idle_worker(job: JobIndex, releasers: Releasers, actor: Actor) -> Wait:
    parent = job.parent(actor.process)
    sending = [each for each in job.active(parent) if _is_feeder(each)] if parent else []
    orphan = None if parent and not parent.exit else "it will notice that its parent has gone"
    wait = Blocked("loader", "work from its loader", possible_releasers=sending, retries=True, may_move_because=orphan)
    side = (each for each in job.active(parent) if not (each.is_main or each.thread.native)) if parent else ()
    releasers.add_if_seen(wait, side, _SEND_WORK)
    return wait
