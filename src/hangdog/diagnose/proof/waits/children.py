"""Waits for child processes, and launchers, which only relay."""

from ....libraries import library_top
from ....model.processes import Process
from ....model.threads import Child
from ...frames import find
from ...job import Actor, JobIndex
from ..graph import Wait
from ..releasers import subject


def read(job: JobIndex, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    children = job.children(actor.process)
    if find(thread.stack, "elastic/agent/server/api.py", "_invoke_run") or (
        actor.is_main and thread.name == "pt_elastic"
    ):
        return Wait(
            "child", "its workers", _mains(job, children), may_move_because="a launcher keeps checking on its workers"
        )
    if find(library_top(thread.stack)[:2], "multiprocessing/forkserver.py", "main"):
        # It tells its client when one of the processes that it forked has ended.
        parent = job.parent(actor.process)
        forked = [each for each in job.children(parent) if each.multiprocessing] if parent else []
        return Wait("child", "the processes that it forked", possible_releasers=_mains(job, forked))
    told = subject(thread, Child)
    if thread.state == "R" or not (told or (call and call.kind == "wait")):
        return None
    pid = told.pid if told else call.child if call else None
    awaited = children if pid is None else [each for each in [job.processes.get((actor.process.node, pid))] if each]
    mains = _mains(job, awaited)
    return Wait("child", "a process to end", mains, may_move_because=None if mains else "the process has just ended")


def _mains(job: JobIndex, processes: list[Process]) -> list[Actor]:
    return [job.main(process) for process in processes if not process.exit]
