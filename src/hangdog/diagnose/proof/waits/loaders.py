"""A DataLoader waits on the worker that owes the next batch. If that worker is idle, the batch is lost."""

from ....libraries import library_top
from ....libraries.cpython import is_polling
from ....libraries.torch_data import awaits_work, is_loader_worker
from ....model.processes import Process
from ....model.threads import Fetch
from ...frames import DATALOADER, find
from ...job import Actor, JobIndex
from ..graph import Wait
from ..releasers import subject


def is_fetching(actor: Actor) -> bool:
    inside = library_top(actor.thread.stack)
    if find(inside, DATALOADER, "_get_data", "_try_get_data", "_get_batch"):
        return True
    return len(inside) > 1 and find(inside, DATALOADER, "__next__") is not None and inside[0].function == "wait"


def owing_workers(job: JobIndex, actor: Actor) -> list[Process]:
    """Without a probe, it could be any of them."""
    if fetch := subject(actor.thread, Fetch):
        return [worker for pid in fetch.owing if (worker := job.processes.get((actor.process.node, pid)))]
    return [each for each in job.descendants(actor.process) if is_loader_worker(each)]


def read(job: JobIndex, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    if actor.is_main and awaits_work(thread.stack):
        return _idle_worker(job, actor)
    if not is_fetching(actor):
        return None
    if find(thread.stack, "multiprocessing/resource_sharer.py"):  # asking some worker for a batch's memory
        senders = [each for each in job.descendants(actor.process) if is_loader_worker(each) and not each.exit]
        return Wait(
            "loader",
            "a batch from its loader",
            list(map(job.main, senders)),
            may_move_because="a worker may yet answer",
        )
    if (call and call.kind == "read") or not is_polling(thread.stack):  # such as half a message in the pipe
        return None
    fetch, workers = subject(thread, Fetch), owing_workers(job, actor)
    wait = Wait(
        "loader", f"batch {fetch.batch + 1} from its loader" if fetch else "a batch from its loader", retries=True
    )
    busy = [each for worker in workers for each in job.active(worker) if each.is_main or _is_feeder(each)]
    wait.owners = busy or [job.main(worker) for worker in workers if not worker.exit]
    pinning = job.by_ident(actor.process, fetch.pin_thread) if fetch else None
    if pinning and not awaits_work(pinning.thread.stack):
        wait.owners = [pinning, *busy]
    if not fetch:
        wait.may_move_because = "the loader may have a time-out"
    elif fetch.timed:
        wait.may_move_because = "the loader has a time-out"
    elif not all((worker := job.processes.get((actor.process.node, pid))) and not worker.exit for pid in fetch.workers):
        wait.may_move_because = "the loader will notice that a worker has died"
    elif fetch.pin_thread and not pinning:
        wait.may_move_because = "the loader will notice that its pin-memory thread has died"
    elif pinning and pinning not in wait.owners and not _did_nothing(job, pinning):
        wait.may_move_because = "its pin-memory thread has moved"
    elif not wait.owners or not all(
        _did_nothing(job, each) for w in workers for each in job.actors(w) if _is_feeder(each)
    ):
        wait.may_move_because = "a batch may be on its way"
    return wait


def _is_feeder(actor: Actor) -> bool:
    return find(actor.thread.stack, "multiprocessing/queues.py", "_feed") is not None


def _did_nothing(job: JobIndex, actor: Actor) -> bool:
    earlier = job.earlier(actor)
    return earlier is None or earlier.thread.io_bytes == actor.thread.io_bytes


def _idle_worker(job: JobIndex, actor: Actor) -> Wait:
    parent = job.parent(actor.process)
    sending = [each for each in job.active(parent) if _is_feeder(each)] if parent else []
    orphan = None if parent and not parent.exit else "it will notice that its parent has gone"
    return Wait("loader", "work from its loader", possible_releasers=sending, retries=True, may_move_because=orphan)
