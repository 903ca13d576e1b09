"""Waits that no living thread is on its way to end, by what the source and the stacks show. It takes no probe."""

from ...libraries import cpython, users
from ...libraries.torch_data import awaits_work
from ...model.base import Frame
from ...model.causes import Cause
from .. import release_sites
from ..job import Actor
from ..wording.names import at, doing, location
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule

_LOCK_FIX = "take the lock in a `with` block, so that it is released on every path."
_SIGNAL_FIX = "have the other side answer on every path, in a `finally`, and wait with a time-out."


@PathRule
def nobody_provides(path: WaitPath) -> PathEnd | None:
    job, wait = path.job, path.wait
    releases = release_sites.releases(job, path.actor, wait)
    if releases is None or path.guesses or wait.owners or not _seems_for_good(path):
        return None
    if release_sites.providers(job, path.actor, wait):
        return None
    functions = " or ".join(dict.fromkeys(f"`{each.function}`" for each in releases))
    why = f"no other thread is in {functions}, or in a caller" if releases else "no line that was read releases it"
    calls = [location(job, Frame(each.file, each.line, each.function), "this would release it") for each in releases]
    summary = f"{path.who} {doing(wait)}{at(path.stack)}, and no thread seems to be on its way to release it"
    is_lock, lines = wait.kind == "lock", [*path.here(), *calls[:1], *path.here(depth=2)]
    cause: Cause = "orphaned-lock" if is_lock else "producer-gone"
    found = blame(job, cause, summary, [path.actor.process], lines, [why], _LOCK_FIX if is_lock else _SIGNAL_FIX)
    return PathEnd(Tier.LIKELY if path.stuck else Tier.POSSIBLE, found, "nobody")


def _seems_for_good(path: WaitPath) -> bool:
    """Whether it is stuck, or only threads that nobody could look into stand in the way of saying so."""
    if path.stuck or path.wait.may_move_because or path.actor.process.probe != "absent":
        return path.stuck
    others = (each for each in path.wait.possible_releasers if isinstance(each, Actor))
    return not any(path.context.graph.waits[each].may_move_because and _may_call_anything(each) for each in others)


def _may_call_anything(actor: Actor) -> bool:
    """A library's thread runs what it was handed, as a timer does."""
    stack = cpython.since_its_start(actor.thread.stack)
    return not users(stack) and not awaits_work(stack)


@PathRule
def manager_lock(path: WaitPath) -> PathEnd | None:
    """A manager keeps a lock for a process that has gone."""
    job, process = path.job, path.actor.process
    frame = cpython.MANAGER_LOCK.on(path.stack) and next(iter(users(path.stack)), None)
    source = job.source(frame) if frame else None
    if process.probe != "absent" or not source or not source.text.startswith("with "):
        return None
    threads = [each for other in job.neighbours(process) for each in job.active(other)]
    stacks = [cpython.since_its_start(each.thread.stack) for each in threads]
    unread = any(each.is_main and not each.thread.stack for each in threads)
    if unread or any(job.source(each).within for stack in stacks for each in users(stack)):
        return None
    summary = f"{path.who} waits for a manager's lock{at(path.stack)}, which no living thread seems to hold"
    why = (
        "no thread of the job is inside a `with` block, and a manager does not release the lock of a process that ends"
    )
    fix = "let a process that holds the lock finish before you end it, and take the lock with a time-out."
    return PathEnd(Tier.LIKELY, blame(job, "orphaned-lock", summary, [], path.here(), [why], fix), "a process (gone)")
