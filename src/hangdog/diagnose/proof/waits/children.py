"""Reads waits for child processes: by a call that blocks, by polling, and in a launcher."""

from ....libraries import cpython, launchers, library_top, pools, torch_core, users
from ....libraries.base import Role
from ....model.processes import Process
from ....model.threads import Child
from ...job import Actor, JobIndex
from ..graph import Blocked, Wait

_AN_END = "a process to end"


def read(job: JobIndex, actor: Actor) -> Wait | None:
    return _in_a_library(job, actor) or _in_a_call(job, actor)


def _in_a_library(job: JobIndex, actor: Actor) -> Wait | None:
    thread, inside = actor.thread, library_top(actor.thread.stack)
    children = job.children(actor.process)
    if actor.role is Role.LAUNCHER:
        wait = _for_any(_mains(job, children), "its workers")
        if _has_a_failure_to_notice(children):
            wait.may_move_because = "it will notice that a worker has failed"
        return wait
    if launchers.AWAITS_NODES.on(thread.stack):
        return Wait("child", "the other nodes", may_move_because="a node could still join")
    if cpython.FORK_SERVER.on(inside[:2]):
        # It tells its client when one of the processes that it forked has ended.
        parent = job.parent(actor.process)
        forked = [each for each in job.children(parent) if each.multiprocessing] if parent else []
        return Blocked("child", "the processes that it forked", possible_releasers=_mains(job, forked))
    if thread.syscall and thread.syscall.kind == "poll" and torch_core.SPAWN_JOIN.on(inside):
        return _for_any(_mains(job, [each for each in children if each.multiprocessing or each.rank is not None]))
    if pools.polls_workers(inside) and (busy := _at_work(job, actor.process)):
        return Wait("child", "its workers", busy, may_move_because="it polls them, and may have a time limit")
    return None


def _has_a_failure_to_notice(workers: list[Process]) -> bool:
    """Return whether a rank has failed that belongs to the same round of restarts as the living ones."""
    rounds = {each.restarts_left for each in workers if not each.exit}
    return any(
        each.exit and each.exit.code and each.rank is not None and each.restarts_left in rounds for each in workers
    )


def _in_a_call(job: JobIndex, actor: Actor) -> Wait | None:
    told, call = actor.thread.subject(Child), actor.thread.syscall
    if actor.thread.state == "R" or not (told or (call and call.kind == "wait")):
        return None
    if (pid := told.pid if told else call.child if call else None) is not None:
        child = job.processes.get((actor.process.node, pid))
        return _for_any(_mains(job, [child] if child else []))
    wait = _for_any(_awaited_children(job, actor))
    wait.possible_releasers = [each for each in job.active(actor.process) if each is not actor and each.thread.stack]
    return wait  # any of those could start a child that ends


def _awaited_children(job: JobIndex, parent: Actor) -> list[Actor]:
    """Return the main threads of the children whose exit would wake `parent`. A shell's `tail -f` is left out."""
    strays = [each for each in job.neighbours(parent.process) if each.parent is None and each is not parent.process]
    mains = _mains(job, [*job.children(parent.process), *strays])  # one whose parent was not seen may be its child
    if parent.role is not Role.SHELL or not any(map(_trains, job.descendants(parent.process))):
        return mains
    return [main for main in mains if main.role is not Role.UTILITY] or mains


def _trains(process: Process) -> bool:
    return process.rank is not None or bool(process.progress and (process.progress.steps or process.progress.batches))


def polled(job: JobIndex, actor: Actor, wait: Wait) -> list[Actor]:
    """Return the threads that a sleeping main thread is probably polling, such as its busy children's main threads."""
    process, thread = actor.process, actor.thread
    if wait.kind == "sleep" and (awaited := polled_threads(job, actor)):
        return awaited
    if not actor.is_first or thread.state != "S":
        return []
    if not actor.is_main:
        return [main for main in [job.main(process)] if main not in wait.owners]
    stopped = [main for main in _mains(job, job.children(process)) if main.thread.state == "T" and not thread.stack]
    if (
        _trains(process)
        or wait.owners
        or wait.kind not in ("sleep", "unknown", "signal")
        or not job.evidence.has_kernel_state
    ):
        return stopped
    return stopped or _at_work(job, process)


def polled_threads(job: JobIndex, actor: Actor) -> list[Actor]:
    """Return the threads that a sleeping loop awaits: those that set what it tests, or that its function began."""
    own = users(actor.thread.stack)
    if not own or library_top(actor.thread.stack):
        return []
    source, side = job.source(own[0]), [each for each in job.active(actor.process) if each is not actor]
    if leading := {name for each in source.released_at or () for name in each.run_by}:
        stacks = ((each, users(each.thread.stack)) for each in side if not each.is_main)
        return [each for each, stack in stacks if stack[:1] != own[:1] and any(f.function in leading for f in stack)]
    if not source.repeats or source.repeats.kind != "worker":
        return []
    started = [(each, each.thread.origin) for each in side]
    started += [(job.main(each), each.origin) for each in job.children(actor.process) if not each.exit]
    here = (own[0].file, own[0].function)
    return [each for each, origin in started if any((frame.file, frame.function) == here for frame in origin)]


def _at_work(job: JobIndex, parent: Process) -> list[Actor]:
    """Return the main threads of the children that run the job's code, or that have a descendant which does."""

    def works(process: Process) -> bool:
        main = job.main(process)
        return not (process.exit or main.is_inert) and bool(users(main.thread.stack)) and not awaits_a_task(main)

    return _mains(job, [child for child in job.children(parent) if any(map(works, (child, *job.descendants(child))))])


def busy_pool_workers(job: JobIndex, parent: Process) -> list[Actor]:
    """Return the main threads of the children that are workers of a pool or an executor, and are running a task."""
    mains = _mains(job, job.children(parent))
    return [each for each in mains if pools.runs_a_task(cpython.since_its_start(each.thread.stack))]


def awaits_a_task(main: Actor) -> bool:
    return cpython.is_idle_pool_worker(main.thread.stack) or pools.is_idle_worker(main.thread.stack)


def _for_any(mains: list[Actor], what: str = _AN_END) -> Wait:
    return Blocked("child", what, mains, may_move_because=None if mains else "the process has just ended")


def _mains(job: JobIndex, processes: list[Process]) -> list[Actor]:
    return [job.main(process) for process in processes if not process.exit]
