"""Finds the thread of a process that trains, where that is not the one that the program began on."""

from ..libraries import runs_training, users
from ..model.processes import Process
from ..model.threads import Fetch, Joined, Signal, Thread


def stand_in(process: Process) -> Thread | None:
    """Return the one background thread that trains while the main thread only waits or polls, or else None."""
    first = process.main
    trainers = _trainers(process)
    if first is None or first.tid in trainers or not _only_attends(first):
        return None
    at_work = [thread for thread in process.threads if thread.tid in trainers and users(thread.stack)]
    return at_work[0] if len(at_work) == 1 else None


def _trainers(process: Process) -> set[int]:
    """Return the ids of the threads that have taken steps or, before the first step, issued collectives."""
    if process.progress and process.progress.steps:
        return set(process.progress.trainers) | _given_work(process)
    issuers = {ident for membership in process.memberships for ident in membership.issuers}
    waits = any(each.pending for each in process.memberships)
    return _given_work(process) or {thread.tid for thread in process.threads if waits and thread.ident in issuers}


def _given_work(process: Process) -> set[int]:
    """Return the ids of the side threads on which Ray runs the job's training loop or an actor's call."""
    runner, side = process.runner, [thread for thread in process.threads if thread.tid != process.pid]
    calls = {task.thread for task in runner.tasks} if runner and not runner.internal else set()
    return {each.tid for each in side if runs_training(each.stack) or (each.ident and each.ident in calls)}


def _only_attends(thread: Thread) -> bool:
    if thread.subject(Joined) or thread.subject(Signal):
        return True
    return thread.syscall is not None and thread.syscall.kind in ("sleep", "poll") and not thread.subject(Fetch)
