"""Finds who, by the source, should end a wait for a queue, an event or a lock. It guides blame, never a proof."""

from ..libraries import cpython, library_top, users
from ..model.base import Frame
from ..model.release_sites import Release
from ..model.report import Location
from .job import Actor, JobIndex
from .proof.graph import Wait
from .proof.waits.children import busy_pool_workers, polled_threads
from .wording.names import location, short

_KINDS = ("signal", "lock", "semaphore", "native", "pipe", "sleep")


def releases(job: JobIndex, actor: Actor, wait: Wait) -> tuple[Release, ...] | None:
    """Return the calls in the user's source, such as `put` or `set`, that would end a thread's wait, or None."""
    stack = actor.thread.stack
    own = users(stack) if wait.kind in _KINDS and cpython.is_only_standard(library_top(stack)) else ()
    return job.source(own[0]).released_at if own else None


def providers(job: JobIndex, actor: Actor, wait: Wait) -> list[Actor]:
    """Return the threads that are on their way to the awaited `put`, `set` or `release`, or run a pool's task."""
    if wait.kind == "sleep":
        return polled_threads(job, actor)
    is_a_result = wait.resource in ("pool result", "future") and not wait.owners
    if is_a_result and (workers := busy_pool_workers(job, actor.process)):
        return workers
    leading = {name for each in releases(job, actor, wait) or () for name in each.run_by}
    here = users(actor.thread.stack)[:1]
    others = (each for each in wait.possible_releasers if leading and isinstance(each, Actor))
    stacks = ((each, users(cpython.since_its_start(each.thread.stack))) for each in others)
    return [each for each, own in stacks if own[:1] != here and any(frame.function in leading for frame in own)]


def skipping_branches(job: JobIndex, actor: Actor, wait: Wait) -> list[Location]:
    """Return the `if`s and handlers that could have skipped the `put`, `set` or `release` that a thread waits for."""
    found = () if wait.owners and wait.kind == "lock" else releases(job, actor, wait) or ()
    skips = [(order, each, line) for each in found for order, line in enumerate(each.skipped_at)]
    return [
        location(job, Frame(*line), f"this can skip the release at {short(Frame(each.file, each.line))}")
        for _, each, line in sorted(skips, key=lambda skip: skip[0])
    ]
