"""Finds deadlocks over locks that Python does not show: the GIL, and a lock inside a native library."""

from ...libraries import cpython
from ...model.report import Link
from ..job import Actor
from ..proof.waits import gil
from ..wording import inside
from ..wording.names import at, doing, place, thread_name
from .base import Tier, blame
from .context import WaitPath
from .paths import PathEnd, PathRule

_GIL_FIX = (
    "if that call waits for {other}, it must release the GIL first, which is for its library to mend: look for a newer "
    "release. Meanwhile, let that thread finish its work before the call, or give it no Python to run."
)
_FINALIZER_FIX = (
    "keep {library}'s objects out of reference cycles, or close them yourself, so that the collector does not free "
    "them on that thread; or turn it off (`gc.disable()`) for as long as this call takes."
)
_CALLBACK_FIX = "do not wait, in code that {library} has called, for another thread that uses {library}."


@PathRule
def gil_deadlock(path: WaitPath) -> PathEnd | None:
    """Find a thread that keeps the GIL while it waits for something in its own process, where another needs the GIL."""
    job, actor, graph = path.job, path.actor, path.context.graph
    if gil.holder(job, actor.process) is not actor or not _sleeps_for_good(actor):
        return None
    others = [each for each in job.active(actor.process) if graph.wait_of(each).kind == "gil"]
    if path.wait.kind in ("pipe", "socket", "file", "file-lock", "child", "input"):
        others = [each for each in others if each in path.wait.possible_releasers and not path.wait.owners]
    if not others or path.wait.kind in ("collective", "p2p", "rendezvous"):
        return None
    other = max(others, key=lambda each: (_shared_library(actor, each) is not None, each.thread.native))
    name = thread_name(job, other)
    summary = f"{path.who} keeps the GIL while it waits{at(path.stack)}{inside.within(actor)}, and {name} needs the GIL"
    evidence = [f"{name} has asked for it since the look before{inside.within(other)}", "that wait has no time-out"]
    return _cycle(path, other, "the GIL", Tier.LIKELY, summary, evidence, _GIL_FIX.format(other=name))


@PathRule
def library_lock(path: WaitPath) -> PathEnd | None:
    """Find a thread that a library has called back, and that waits there for a thread which is blocked in that library.

    A library that takes a lock around its calls, as h5py does, keeps it during the callback.
    """
    job, actor, wait = path.job, path.actor, path.wait
    if wait.kind not in ("signal", "join", "lock") or path.guesses:
        return None
    for other in (each for each in job.active(actor.process) if each is not actor and _sleeps_for_good(each)):
        theirs, is_finalizing = path.context.graph.wait_of(other), inside.finalizer(other) is not None
        is_hidden = theirs.kind in ("native", "lock") and not other.thread.subjects and other.thread.stack
        if is_hidden and (is_finalizing or other in wait.owners) and (package := _shared_library(actor, other)):
            name, library = thread_name(job, other), inside.release(actor, package)
            summary = (
                f"{path.who} {doing(wait)}{at(path.stack)} from inside {library}, in which {name} waits for a lock"
            )
            evidence = [f"that call into {package} has not returned, so it still has the locks that it took"]
            evidence += inside.facts(job, other, name)
            fix = (_FINALIZER_FIX if is_finalizing else _CALLBACK_FIX).format(library=package)
            return _cycle(path, other, f"a lock in {package}", Tier.FAULT, summary, evidence, fix)
    return None


def _sleeps_for_good(actor: Actor) -> bool:
    call = actor.thread.syscall
    return actor.thread.state == "S" and call is not None and call.timed is False


def _shared_library(caller: Actor, other: Actor) -> str | None:
    """Return the package that `other` is innermost in, if `caller` has entered it too."""
    entered = set(map(inside.package_at, (*caller.thread.inside, *cpython.since_its_start(caller.thread.stack))))
    return next((each for each in inside.packages(other)[-1:] if each in entered), None)


def _cycle(path: WaitPath, other: Actor, lock: str, tier: Tier, summary: str, evidence: list[str], fix: str) -> PathEnd:
    job, name = path.job, thread_name(path.job, other)
    lines = path.here(depth=2)[:1] + place(job, other.thread.stack, "waits here")
    lines += path.here(depth=2) + place(job, other.thread.origin, "started here")
    found = blame(job, "lock-cycle", summary, [path.actor.process], lines, evidence, fix)
    found.chain = [Link(path.who, name, path.wait.what), Link(name, path.who, lock, "cycle")]
    return PathEnd(tier, found)
