"""Waits for child processes, and launchers, which only relay."""

from ....libraries import cpython, launchers, library_top, torch_core
from ....libraries.base import Role
from ....model.processes import Process
from ....model.threads import Child
from ...job import Actor, JobIndex
from ..graph import Blocked, Wait


def read(job: JobIndex, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    children = job.children(actor.process)
    if actor.role is Role.LAUNCHER:
        return _for_any(_mains(job, children), "its workers")
    if launchers.AWAITS_NODES.on(thread.stack):
        return Wait("child", "the other nodes", may_move_because="a node could still join")
    if cpython.FORK_SERVER.on(library_top(thread.stack)[:2]):
        # It tells its client when one of the processes that it forked has ended.
        parent = job.parent(actor.process)
        forked = [each for each in job.children(parent) if each.multiprocessing] if parent else []
        return Blocked("child", "the processes that it forked", possible_releasers=_mains(job, forked))
    if call and call.kind == "poll" and torch_core.SPAWN_JOIN.on(library_top(thread.stack)):
        spawned = [each for each in children if each.multiprocessing or each.rank is not None]
        return _for_any(_mains(job, spawned), "a process to end")
    told = thread.subject(Child)
    if thread.state == "R" or not (told or (call and call.kind == "wait")):
        return None
    if (pid := told.pid if told else call.child if call else None) is not None:
        child = job.processes.get((actor.process.node, pid))
        return _for_any(_mains(job, [child] if child else []), "a process to end")
    mains = _mains(job, children)
    if actor.role is Role.SHELL:  # the `tee` in a pipeline, say, which lasts as long as the command before it
        mains = [main for main in mains if main.role is not Role.UTILITY] or mains
    return _for_any(mains, "a process to end")


def _for_any(mains: list[Actor], what: str) -> Wait:
    return Blocked("child", what, mains, may_move_because=None if mains else "the process has just ended")


def _mains(job: JobIndex, processes: list[Process]) -> list[Actor]:
    return [job.main(process) for process in processes if not process.exit]
