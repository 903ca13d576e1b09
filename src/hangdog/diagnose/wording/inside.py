"""Words what is inside a stuck thread's call: the library and its version, the native code, the GIL and the data."""

from itertools import groupby

from ...libraries import cpython, library_top, native
from ...libraries.paths import installed_path, is_standard, package_of
from ...model.base import Frame
from ..job import Actor, JobIndex
from ..proof.waits import gil
from .names import short

MOST_NATIVE_FRAMES = 5


def package_at(frame: Frame) -> str:
    """Return the third-party package that a frame is in, or "". A wheel's bundled libraries count as its own."""
    path = installed_path(frame.file) or ""
    return "" if is_standard(path) else package_of(path).partition(".")[0]


def _entries(actor: Actor) -> list[tuple[str, Frame]]:
    """Return each third-party package that the user's line is inside, with its first frame, outermost first."""
    thread = actor.thread
    frames = (*thread.inside, *library_top(cpython.since_its_start(thread.stack)))
    owned = [(package, each) for each in reversed(frames) if (package := package_at(each))]
    if len({thread.stack, *thread.visited}) > 1:  # a running thread only passes through the others
        owned = [pair for pair in owned if all(pair[0] in map(package_at, stack) for stack in thread.visited)]
    # A private package, such as `_polars_runtime`, is a part of the one that has called it.
    owned = [pair for pair in owned if not pair[0].startswith("_")] or owned
    found = [next(group) for _, group in groupby(owned, key=lambda pair: pair[0])]
    return [each for each in found if each[0] != "torch"] or found[:1]


def packages(actor: Actor) -> list[str]:
    """Return the third-party packages that a thread's line is inside, outermost first."""
    return [package for package, _ in _entries(actor)]


def release(actor: Actor, package: str) -> str:
    """Return a package's name with its version, where that is known."""
    return actor.process.versions.get(package, package)


def call(actor: Actor) -> str:
    """Return what a thread's line has called, such as "numpy 2.4.6, `svd`, in LAPACK's `dgesdd`", or ""."""
    entries, thread, parts = _entries(actor), actor.thread, []
    for package, frame in dict(entries[:1] + entries[-1:]).items():
        if frame not in thread.native_stack:
            parts.append(release(actor, package) + (f", `{frame.function}`" if frame.function[:1].isalpha() else ""))
        elif not parts or native.finalizer((), thread.native_stack):
            parts.append(release(actor, package))
    return ", in ".join(filter(None, [*parts, _native_code(actor)]))


def _native_code(actor: Actor) -> str:
    thread = actor.thread
    if routine := native.lapack_routine(thread.native_stack):
        return f"LAPACK's `{routine}`"
    by_its_counter = [thread.syscall.library] if thread.syscall and thread.syscall.library else []
    files = (*(frame.file for frame in thread.native_stack), *by_its_counter)
    return next((file.rpartition("/")[2] for file in files if not native.is_system(file)), "")


def within(actor: Actor) -> str:
    """Return `call` as the end of a clause."""
    return f", in {text}" if (text := call(actor)) else ""


def finalizer(actor: Actor) -> Frame | None:
    return native.finalizer(cpython.since_its_start(actor.thread.stack), actor.thread.native_stack)


def facts(job: JobIndex, actor: Actor, who: str) -> list[str]:
    """Return a sentence for each thing that is known of the call that a thread is stuck in."""
    thread, told = actor.thread, []
    if text := call(actor):
        told.append(f"{who} is in {text}")
    if frame := finalizer(actor):
        which = f"`{frame.function}` at {short(frame)}" if frame.line else f"`{frame.function}`"
        told.append(f"{who} is running a finalizer, {which}, which the collector can start in the middle of any code")
    if gil.holder(job, actor.process) is actor:
        told.append(f"{who} holds the GIL, so no other thread of its process can run Python")
    if thread.sample is not None:
        told.append(f"it is fetching sample {thread.sample} of the dataset")
    if thread.operands:
        told.append(f"its line reads {', '.join(f'`{name}` ({shape})' for name, shape in thread.operands.items())}")
    if named := [each.function for each in thread.native_stack if native.is_telling(each)]:
        frames = ", ".join(f"`{native.readable(name)}`" for name in list(dict.fromkeys(named))[:MOST_NATIVE_FRAMES])
        told += [f"its native frames, innermost first: {frames}"] if len(named) > 1 or not text else []
    return told


def next_step(actor: Actor) -> str:
    """Return advice on how to learn what keeps a thread in native code."""
    if actor.thread.native_stack and (entered := packages(actor)):
        library = release(actor, entered[-1])
        return f"look for these native frames in the issues of {library}, and try the call alone with the same input."
    return f"collect its native stack with `py-spy dump --native --pid {actor.process.pid}`, and those of its children."
