"""Waits for a thread that is gone."""

from collections.abc import Hashable

from ...libraries import cpython, library_top, users
from ...model.causes import Cause
from ...model.processes import Error, Process
from ...model.report import Location
from ...model.threads import PastThread
from .. import release_sites
from ..job import JobIndex
from ..proof.waits.loaders import is_fetching
from ..wording.names import at, doing, past_name, place
from .base import Tier, blame
from .context import WaitPath
from .faults import kind_of, raiser
from .paths import PathEnd, PathRule, only_serves
from .workers import is_between_processes

JUST_BEFORE_S = 60

_PASS_IT_ON = "mend that exception. So that the next one ends the job, catch it in the {} and hand it to the waiter."
_SIGNAL_THE_END = "have the other side signal its end in a `finally`, and wait with a time-out."
_UNPICKLE = (
    "make what the worker returns or raises safe to unpickle. An exception is rebuilt as `cls(*self.args)`, so pass "
    "all its arguments on to `super().__init__`, or define `__reduce__`."
)


def thread_failure(process: Process) -> Error | None:
    """The latest exception that ended a thread or a task in a process."""
    ended = {thread.name for thread in process.ended_threads}
    for error in reversed(process.errors):
        if error.kind in ("thread", "future") or (error.thread in ended and users(error.stack)):
            return error
    return None


@PathRule
def dead_thread(path: WaitPath) -> PathEnd | None:
    """A wait that nobody owns, beside a thread that has raised or where none is left to end it."""
    error = thread_failure(path.actor.process)
    if error and (tier := _depends_on_it(path, error)):
        return _after_an_exception(path, error, tier)
    if not _lacks_a_thread(path) or release_sites.providers(path.job, path.actor, path.wait):
        return None
    return _after_an_end(path) if (path.stuck or _is_left_alone(path)) and not only_serves(path, path.actor) else None


def _lacks_a_thread(path: WaitPath) -> bool:
    wait = path.wait
    in_process = wait.kind in ("lock", "signal") or (wait.kind == "socket" and path.actor.thread.tasks)
    idle_pool_thread = cpython.THREAD_POOL.on(path.stack[:1])
    return bool(in_process) and not (wait.owners or idle_pool_thread or is_between_processes(path))


def _could_have_released(path: WaitPath, ended: PastThread) -> bool:
    """Whether the source leaves it open that this was the thread to end the wait."""
    releases = release_sites.releases(path.job, path.actor, path.wait)
    leading = {name for each in releases or () for name in each.run_by}
    return any(releases is None or frame.function in leading for frame in users(ended.stack))


def _is_left_alone(path: WaitPath) -> bool:
    """Whether a dump shows a wait for another thread, and none. An event or a loader is often just a way to sleep."""
    in_process = cpython.THREADING.on(path.stack[:1]) or cpython.LOGGING.on(path.stack[:1])
    sleeps = path.wait.resource == "event" or is_fetching(path.actor)
    return path.alone_in_dump and bool(in_process) and not sleeps


def _depends_on_it(path: WaitPath, error: Error) -> Tier | None:
    """How well the thread that raised explains this wait, whatever its siblings are doing."""
    if _lacks_a_thread(path):
        return Tier.FAULT
    if error.kind != "thread" or path.guesses:
        return None
    waits_in = {frame.file for frame in library_top(path.stack) if frame not in cpython.THREADING}
    if any(frame.file in waits_in for frame in error.stack if frame not in cpython.CONNECTION):
        return Tier.FAULT  # a thread of the very library that it waits in
    job, progress = path.job, path.actor.process.progress
    is_recent = job.evidence.has_clock and error.time > job.now.time - (job.evidence.quiet_s or 0) - JUST_BEFORE_S
    came_last = progress is not None and error.steps == progress.steps
    polls = path.wait.kind == "sleep" or (path.wait.kind == "running" and came_last)
    return Tier.LIKELY if is_recent and polls and _has_started(path, error) else None


def _has_started(path: WaitPath, error: Error) -> bool:
    """Whether the thread was started from a file that the waiter's innermost line is in too."""
    origins = (users(each.origin)[:1] for each in path.actor.process.ended_threads if each.name == error.thread)
    return any(frame.file == own.file for origin in origins for frame in origin for own in users(path.stack)[:1])


def _after_an_exception(path: WaitPath, error: Error, tier: Tier) -> PathEnd:
    job, process = path.job, path.actor.process
    name = raiser(job, process, error) if error.kind == "future" else past_name(error.thread)
    locations = place(job, error.stack, "raised here") + path.here() + place(job, error.stack, depth=3)
    fate, fix = (
        f"{name} raised {error.text}{at(error.stack)}",
        _PASS_IT_ON.format("task" if error.kind == "future" else "thread"),
    )
    why = "no living thread can release it" if path.stuck else "an exception ends only its own thread, and tells nobody"
    if cpython.UNPICKLES.on(error.stack):
        why, fix = "it was unpickling what another process had sent", _UNPICKLE
        locations = _sent_from(job, process, error) + locations
    return _dead_end(path, tier, fate, locations, why, fix, name, (kind_of(error),))


def _sent_from(job: JobIndex, process: Process, error: Error) -> list[Location]:
    """Where a child raised the exception whose class the error names. If it names none, the only one raised."""
    raised = [each for child in job.children(process) for each in child.errors]
    is_alone = cpython.omits_its_class(error.message) and len({each.type for each in raised}) == 1
    sent = (each for each in raised if is_alone or each.type in error.message)
    return [line for each in sent for line in place(job, each.stack, f"a worker raised {each.type} here")][:1]


def _after_an_end(path: WaitPath) -> PathEnd:
    job, why = path.job, "no living thread can release it"
    ended = next(
        (each for each in reversed(path.actor.process.ended_threads) if _could_have_released(path, each)), None
    )
    if ended is None:
        tier = Tier.POSSIBLE if path.wait.possible_releasers else Tier.LIKELY
        why = "no thread that could release it was seen to raise an exception or to end"
        return _dead_end(path, tier, "no thread is left that could release it", path.here(), why, _SIGNAL_THE_END)
    name = past_name(ended)
    locations = path.here() + place(job, ended.stack, "this thread ended") + place(job, ended.origin, "started here")
    return _dead_end(path, Tier.LIKELY, f"{name} has ended", locations, why, _SIGNAL_THE_END, name)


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
    found = blame(path.job, cause, summary, [path.actor.process], locations, [why], fix)
    return PathEnd(tier, found, missing, explains=explains, fate="has ended")
