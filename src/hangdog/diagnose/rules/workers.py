"""Finds waits for a worker process that has ended, or whose message was dropped."""

from collections.abc import Iterator

from ...libraries import cpython, message_of
from ...libraries.base import Meaning
from ...libraries.torch_data import awaits_work, is_loader_worker, lost_its_worker
from ...model.processes import Error, Exit, Process
from ..logs.order import when
from ..proof.waits.loaders import is_fetching, owing_workers
from ..wording.names import place, process_name
from .base import Candidate, Tier, blame
from .context import RuleContext, WaitPath
from .faults import accounts_for, death_finding, death_of, exception_finding, has_died, kind_of
from .paths import PathEnd, PathRule

OLD_NEWS_S = 600  # a death this long before the last progress did not stop the job
JUST_BEFORE_S = 5

_PICKLE_FIX = "send only what can be pickled: tensors, arrays and plain containers, not lambdas, generators or locks."


def is_between_processes(path: WaitPath) -> bool:
    """Return whether a thread's wait is one that another process must end."""
    wait, call = path.wait, path.actor.thread.syscall
    if wait.kind in ("pipe", "semaphore") or wait.resource == "pool result" or (call and call.shared):
        return True
    return is_fetching(path.actor) or (wait.kind == "socket" and bool(wait.owners))


def _lacks_a_process(path: WaitPath) -> bool:
    return is_between_processes(path) and not (path.wait.kind == "lock" and path.wait.owners)


@PathRule
def dead_worker(path: WaitPath) -> PathEnd | None:
    """Find a wait for another process, where a child, sibling or parent of the waiter has ended."""
    suspects = (list(_ended_relatives(path)) if _lacks_a_process(path) else []) or list(_killed_helpers(path))
    if not suspects:
        return None
    tier, worker = max(suspects, key=lambda suspect: (-suspect[0], when(suspect[1].exit or Exit())))
    job, name = path.job, process_name(path.job, worker)
    if _is_lock(path):
        death, lock = death_of(job, worker), path.wait.what if path.wait.kind == "lock" else "a manager's lock"
        summary = f"{path.who} waits for {lock}, and {name}, which could have held it, {death.what}"
        locations = place(job, death.stack, "failed here") + path.here() + place(job, worker.origin, "started here")
        fix = "let a process finish with a lock before it is ended: nothing releases the lock of one that dies."
        found = blame(
            job,
            "orphaned-lock",
            summary,
            [worker],
            locations,
            [*death.evidence, "it is not recorded who holds this lock"],
            fix,
        )
    else:
        left = worker.exit and worker.exit.code == 0
        fix = "see that no worker returns while others still count on it." if left else "mend what ended the worker."
        torn = "it died while sending, so half a message is in the pipe" if has_half_a_message(path) else None
        then = f", and {path.who} still waits for {path.wait.what}"
        found = death_finding(job, [worker], then, path.stack, [torn], fix)
        found.fix += f" {noticing_fix(path)}"
    return PathEnd(tier, found, name, explains=accounts_for(job, worker))


def _ended_relatives(path: WaitPath) -> Iterator[tuple[Tier, Process]]:
    """Yield the exited children, siblings and parent of a waiting process, each with how likely it is the cause."""
    job, waiter = path.job, path.actor.process
    parent = job.parent(waiter)
    family = job.children(waiter) + ([parent, *job.children(parent)] if parent and waiter.multiprocessing else [])
    any_end_counts = (path.stuck or _is_lock(path)) and not is_fetching(path.actor)
    for process in filter(_is_worker, family):
        if not process.exit:
            continue
        before_the_quiet_s = job.now.time - (job.evidence.quiet_s or 0) - (process.exit.time or job.now.time)
        if before_the_quiet_s > OLD_NEWS_S:
            continue
        if process.exit.code != 0 and not process.exit.asked:
            yield Tier.FAULT, process
        elif any_end_counts and not is_loader_worker(process):
            # Workers finish and are terminated all the time, so that counts only if it was the last thing to happen.
            came_last = job.evidence.has_clock and before_the_quiet_s < JUST_BEFORE_S
            yield Tier.LIKELY if came_last else Tier.POSSIBLE, process


def _killed_helpers(path: WaitPath) -> Iterator[tuple[Tier, Process]]:
    """Yield the waiter's children of any kind that a signal killed as the job went quiet, or that nobody has reaped."""
    job, wait = path.job, path.wait
    if wait.owners or wait.kind not in ("signal", "pipe", "socket", "sleep", "unknown") or not job.evidence.has_clock:
        return
    for child in job.children(path.actor.process):
        if child.rank is None and (end := child.exit) and (end.code or 0) < 0 and has_died(end):
            came_last = end.time > job.now.time - (job.evidence.quiet_s or 0) - JUST_BEFORE_S
            if came_last or (not end.time and path.stuck):
                yield Tier.LIKELY, child


def _is_lock(path: WaitPath) -> bool:
    return path.wait.kind == "lock" or cpython.MANAGER_LOCK.on(path.stack) is not None


def _is_worker(process: Process) -> bool:
    """Return whether a process is a worker: neither a rank, nor a command that was run through `subprocess`."""
    forked = process.multiprocessing or process.fork is not None
    return process.rank is None and (forked or not cpython.SUBPROCESS.on(process.origin))


def has_half_a_message(path: WaitPath) -> bool:
    return len(path.stack) > 1 and cpython.READS_BODY in path.job.source(path.stack[1]).text


def noticing_fix(path: WaitPath) -> str:
    if is_fetching(path.actor):
        return "`hangdog run --heal` rebuilds a DataLoader's workers when one dies."
    if path.wait.resource == "pool result":
        return cpython.POOL_FIX
    return "To notice next time, wait with a time-out and check that the workers are alive."


@PathRule
def dropped_item(path: WaitPath) -> PathEnd | None:
    """Find a wait for an item that a queue's feeder thread failed to send, and dropped without telling anyone."""
    job, process = path.job, path.actor.process
    if _owes_a_batch(path):
        item, senders, waiter = "the batch", [path.actors[-2].process, process], path.actors[-2]
    elif _lacks_a_process(path) and path.wait.kind != "loader":
        item, senders, waiter = "an item", [process, *job.children(process)], path.actor
    else:
        return None
    failures = [(each, error) for each in senders for error in each.errors if error.kind == "feeder"]
    locations = place(job, waiter.thread.stack)
    if not failures:
        if waiter is path.actor:
            return None
        summary = f"{process_name(job, process)} owes the next batch but is idle, so the batch was lost on its way"
        why = "no exception was seen in the worker or in its queue"
        fix = path.context.next_step(
            "look for a traceback from the worker in the job's output, and at the free space in /dev/shm."
        )
        return PathEnd(Tier.POSITION, blame(job, "unknown", summary, [process], locations, [why], fix))
    sender, error = failures[-1]
    name = process_name(job, sender)
    evidence = [f"its queue's feeder thread raised {error.text}", "a feeder that fails drops the item and tells nobody"]
    if exhausted := message_of(error, Meaning.EXHAUSTED):
        summary = f"{name} ran out of {exhausted.text} while sending {item}, which was dropped"
        found = blame(job, "resource-exhausted", summary, [sender], locations, evidence, exhausted.fix)
    else:
        summary = f"{name} could not send {item}, which was dropped"
        fix = _PICKLE_FIX if "pickl" in error.text.lower() else "mend that exception."
        found = blame(job, "producer-gone", summary, [sender], locations, evidence, fix)
    return PathEnd(Tier.FAULT, found, explains=(kind_of(error),))


def _owes_a_batch(path: WaitPath) -> bool:
    """Return whether a path ends at an idle loader worker from which the loader still expects a batch."""
    if len(path.actors) < 2 or not awaits_work(path.stack) or not is_fetching(path.actors[-2]):
        return False
    return any(path.actor.process is owing for owing in owing_workers(path.job, path.actors[-2]))


def lost_helper(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for a worker process or thread that failed in a log, where no training step follows it."""
    job, then = context.job, ", and the job went no further"
    last_step = max((step.order for step in job.steps), default=float("-inf"))

    def stopped_it(error: Error) -> bool:
        if lost_its_worker(error):
            return False  # A loader that was still in use would have raised, so its workers were being shut down.
        fatal = error.kind == "feeder" or message_of(error, Meaning.EXHAUSTED) is not None
        return bool(context.stopped) or job.evidence.overdue or (fatal and error.order >= last_step)

    for process in job.now.processes if not job.evidence.has_kernel_state else ():
        if process.multiprocessing and process.exit and (context.stopped or process.exit.order >= last_step):
            found = death_finding(job, [process], then, fix="mend what ended the worker.")
            yield Candidate(Tier.DISAGREEMENT, found, explains=accounts_for(job, process))
            return
        for error in filter(stopped_it, (each for each in process.errors if each.kind in ("feeder", "thread"))):
            evidence = ["whoever waits for what it was to deliver is never told"]
            fix = "mend the exception, and pass such failures on to whoever waits."
            found = exception_finding(job, [process], error, then, evidence, fix)
            yield Candidate(Tier.DISAGREEMENT, found, kind_of(error))
            return
