"""Finds waits for a thread that has raised, has ended, or will never make the call that ends the wait."""

from collections.abc import Hashable

from ...libraries import cpython, library_top, users
from ...libraries.torch_data import awaits_work
from ...model.base import Frame
from ...model.causes import Cause
from ...model.processes import Error, Process
from ...model.report import Location
from ...model.threads import PastThread
from .. import release_sites
from ..job import Actor, JobIndex
from ..proof.waits.loaders import is_fetching
from ..wording import inside
from ..wording.names import at, doing, location, past_name, place, thread_name
from .base import Tier, blame
from .context import WaitPath
from .faults import kind_of, raiser
from .paths import PathEnd, PathRule, only_serves
from .workers import is_between_processes

JUST_BEFORE_S = 60

_PASS_IT_ON = "mend that exception. So that the next one ends the job, catch it in the {} and hand it to the waiter."
_SIGNAL_THE_END = "have the other side signal its end in a `finally`, and wait with a time-out."
_NOBODY = "no living thread can release it"
_UNPICKLE = (
    "make what the worker returns or raises safe to unpickle. An exception is rebuilt as `cls(*self.args)`, so pass "
    "all its arguments on to `super().__init__`, or define `__reduce__`."
)


def thread_failure(process: Process) -> Error | None:
    """Return the latest exception that ended a thread or a task in a process, or None."""
    ended = {thread.name for thread in process.ended_threads}
    for error in reversed(process.errors):
        if error.kind in ("thread", "future") or (error.thread in ended and users(error.stack)):
            return error
    return None


@PathRule
def releaser_gone(path: WaitPath) -> PathEnd | None:
    """Find a wait on a lock, queue or event whose releasing thread has raised, has ended, or will not get there."""
    job, wait, error = path.job, path.wait, thread_failure(path.actor.process)
    if error and (tier := _depends_on_it(path, error)):
        return _after_an_exception(path, error, tier)
    releases = release_sites.releases(job, path.actor, wait)
    by_the_graph = _lacks_a_thread(path) and (path.stuck or _is_left_alone(path)) and not only_serves(path, path.actor)
    by_the_source = releases is not None and not (path.guesses or wait.owners) and _seems_for_good(path)
    polls = bool(releases) and not (path.guesses or wait.owners) and _keeps_trying(path)
    ended = [each for each in path.actor.process.ended_threads if _could_have_released(path, each)]
    ended = ended if by_the_graph or polls else []
    if not (by_the_graph or by_the_source or ended) or release_sites.providers(job, path.actor, wait):
        return None
    if ended:
        last, name = ended[-1], past_name(ended[-1])
        lines = path.here() + place(job, last.stack, "this thread ended") + place(job, last.origin, "started here")
        return _dead_end(path, Tier.LIKELY, f"{name} has ended", lines, _NOBODY, _SIGNAL_THE_END, name)
    why, lines = "no thread that could release it was seen to raise an exception or to end", path.here()
    fix = "find the code that should end this wait, and see whether it was started, and whether it can skip that."
    if releases and by_the_source:
        functions = " or ".join(dict.fromkeys(f"`{each.function}`" for each in releases))
        why, first = f"no other thread is in {functions}, or in a caller", releases[0]
        lines += [location(job, Frame(first.file, first.line, first.function), "this would release it")]
    is_likely = (by_the_graph and not wait.possible_releasers) or (by_the_source and path.stuck)
    fate = "no thread seems to be on its way to release it"
    return _dead_end(path, Tier.LIKELY if is_likely else Tier.POSSIBLE, fate, lines, why, fix)


def _seems_for_good(path: WaitPath) -> bool:
    """Return whether the chain's last thread is deadlocked, or would be but for threads that were not inspected."""
    if path.stuck or path.wait.may_move_because or path.actor.process.probe != "absent":
        return path.stuck
    others = (each for each in path.wait.possible_releasers if isinstance(each, Actor))
    return not any(path.context.graph.waits[each].may_move_because and _may_call_anything(each) for each in others)


def _keeps_trying(path: WaitPath) -> bool:
    """Return whether a thread sleeps, or waits with a time-out, in a `while` loop of the job's."""
    call = path.actor.thread.syscall
    return bool(call and call.timed) and any(path.job.source(frame).while_line for frame in users(path.stack)[:1])


def _may_call_anything(actor: Actor) -> bool:
    """Return whether a thread is a library's, and so may run any callback that it was handed, as a timer does."""
    stack = cpython.since_its_start(actor.thread.stack)
    return not users(stack) and not awaits_work(stack)


def _lacks_a_thread(path: WaitPath) -> bool:
    wait = path.wait
    in_process = wait.kind in ("lock", "signal") or (wait.kind == "socket" and path.actor.thread.tasks)
    idle_pool_thread = cpython.THREAD_POOL.on(path.stack[:1])
    return bool(in_process) and not (wait.owners or idle_pool_thread or is_between_processes(path))


def _could_have_released(path: WaitPath, ended: PastThread) -> bool:
    """Return whether, by the source, the thread that has ended may have been the one to end this wait."""
    releases = release_sites.releases(path.job, path.actor, path.wait)
    leading = {name for each in releases or () for name in each.run_by}
    return any(releases is None or frame.function in leading for frame in users(ended.stack))


def _is_left_alone(path: WaitPath) -> bool:
    """Return whether a stack dump shows a wait for a thread that does not exist. `Event.wait` may be just a sleep."""
    in_process = cpython.THREADING.on(path.stack[:1]) or cpython.LOGGING.on(path.stack[:1])
    sleeps = path.wait.resource == "event" or is_fetching(path.actor)
    return path.alone_in_dump and bool(in_process) and not sleeps


def _depends_on_it(path: WaitPath, error: Error) -> Tier | None:
    """Return how strongly another thread's exception explains the wait at the end of `path`, or None if it does not."""
    if _lacks_a_thread(path):
        return Tier.FAULT
    if path.guesses:
        return None
    waits_in = {frame.file for frame in library_top(path.stack) if frame not in cpython.THREADING}
    if error.kind == "thread" and any(
        frame.file in waits_in for frame in error.stack if frame not in cpython.CONNECTION
    ):
        return Tier.FAULT  # a thread of the very library that it waits in
    job, progress = path.job, path.actor.process.progress
    is_recent = job.evidence.has_clock and error.time > job.now.time - (job.evidence.quiet_s or 0) - JUST_BEFORE_S
    came_last = progress is not None and error.steps == progress.steps
    polls = path.wait.kind == "sleep" or (path.wait.kind == "running" and came_last)
    if is_recent and polls and _has_started(path, error):
        return Tier.LIKELY
    awaits_data = path.wait.kind in ("pipe", "socket", "file", "native", "unknown") and not path.wait.owners
    return Tier.POSSIBLE if is_recent and came_last and awaits_data else None


def _has_started(path: WaitPath, error: Error) -> bool:
    """Return whether the thread that raised was started from the file in which the waiter now waits."""
    origins = (users(each.origin)[:1] for each in path.actor.process.ended_threads if each.name == error.thread)
    return any(frame.file == own.file for origin in origins for frame in origin for own in users(path.stack)[:1])


def _after_an_exception(path: WaitPath, error: Error, tier: Tier) -> PathEnd:
    job, process = path.job, path.actor.process
    name = raiser(job, process, error) if error.kind == "future" else past_name(error.thread)
    # The exception of a task that another process ran comes without its stack.
    alike = (each.stack for child in job.children(process) for each in child.errors if each.text == error.text)
    stack = error.stack or next(alike, ())
    locations = place(job, stack, "raised here") + path.here() + place(job, stack, depth=3)
    fate, fix = (
        f"{name} raised {error.text}{at(stack)}",
        _PASS_IT_ON.format("task" if error.kind == "future" else "thread"),
    )
    why = _NOBODY if path.stuck else "an exception ends only its own thread, and tells nobody"
    if cpython.UNPICKLES.on(error.stack):
        why, fix = "it was unpickling what another process had sent", _UNPICKLE
        locations = _sent_from(job, process, error) + locations
    return _dead_end(path, tier, fate, locations, why, fix, name, (kind_of(error),))


def _sent_from(job: JobIndex, process: Process, error: Error) -> list[Location]:
    """Return the line at which a child raised the exception that its parent then failed to unpickle."""
    raised = [each for child in job.children(process) for each in child.errors]
    is_alone = cpython.omits_its_class(error.message) and len({each.type for each in raised}) == 1
    sent = (each for each in raised if is_alone or each.type in error.message)
    return [line for each in sent for line in place(job, each.stack, f"a worker raised {each.type} here")][:1]


def _dead_end(
    path: WaitPath,
    tier: Tier,
    fate: str,
    locations: list[Location],
    why: str,
    fix: str,
    missing: str | None = None,
    explains: tuple[Hashable, ...] = (),
) -> PathEnd:
    cause: Cause = "producer-gone"
    summary = f"{path.who} {doing(path.wait)}, but {fate}"
    if path.wait.kind == "lock":
        cause, summary = "orphaned-lock", f"{path.who} waits for {path.wait.what}, which was never released: {fate}"
        fix = "take the lock in a `with` block, so that it is released on every path."
        for package in inside.packages(path.actor)[-1:]:
            fix = f"the lock is inside {package}: find the earlier call into it that raised or was interrupted."
    found = blame(path.job, cause, summary, [path.actor.process], locations, [why], fix)
    return PathEnd(tier, found, missing, explains=explains, fate="has ended")


@PathRule
def task_never_done(path: WaitPath) -> PathEnd | None:
    """Find a wait in a queue's `join()` while all its consumers wait for more, so `task_done()` was skipped."""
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
