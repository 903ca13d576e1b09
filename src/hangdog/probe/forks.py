"""Notes what a fork leaves behind, and tells whether the child is on its way to another program.

Such a child must stay single-threaded: the kernel refuses `unshare` and `setns` for a user namespace otherwise. What
it will do is read from the names in the code that forked. Rejected: starting the thread later, by a timer or a signal,
which interrupts the child's system calls and still races with its `unshare`. A wrong yes costs a proof, since the
child does not answer; a wrong no, for code that is reached only through a variable, gives the child its thread.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import look, page, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

THREADS_KEPT = 16
FRAMES_READ = 3
MOST_FUNCTIONS_READ = 200

_EXECS = frozenset(f"exec{form}{variant}" for form in "lv" for variant in ("", "e", "p", "pe"))
_NEEDS_ONE_THREAD = _EXECS | {"unshare", "setns"}
_Function: Any = type(lambda: None)

_records: dict[int, dict[str, Any]] = {}  # by the thread that is forking
_warning_filter: Any = None


def before_fork() -> None:
    """Record the names and stacks of the other threads just before a fork, so that the child can report them."""
    known = look.known_threads()
    ours = page.counters[wire.HELPER_TID]
    others = {ident: stack for ident, frame in look.frames().items() if (stack := stacks.capture(frame))}
    threads = [
        {"ident": ident, "name": stacks.text(getattr(known.get(ident), "_name", "")), "stack": stacks.brief(stack)}
        for ident, stack in list(others.items())[:THREADS_KEPT]
    ]
    in_job = len([tid for tid in os.listdir("/proc/self/task") if int(tid) != ours])
    _records[_thread.get_ident()] = {"threads": threads, "native_threads": max(0, in_job - 1 - len(others))}
    if sys.version_info >= (3, 12):
        _hide_fork_warning(in_job == 1)


def take_record() -> dict[str, Any]:
    """Return what the parent's other threads were doing when it forked this process."""
    record = _records.get(_thread.get_ident(), {})
    _records.clear()
    return record


def _hide_fork_warning(hide: bool) -> None:
    """Hide or restore Python's warning about forking with threads, which hangdog's thread alone must not set off."""
    global _warning_filter
    import warnings

    if _warning_filter in warnings.filters:
        warnings.filters.remove(_warning_filter)  # type: ignore[attr-defined]
    if hide:
        warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
        _warning_filter = warnings.filters[0]


def runs_a_command() -> bool:
    """Return whether this child was forked by `subprocess`, which runs Python in it only for a `preexec_fn`."""
    frames = stacks.walk(sys._getframe())
    return bool(frames) and frames[0].f_code.co_filename.endswith("/subprocess.py")


def may_exec() -> bool:
    """Return whether the code that forked this child, or a function that it names, can exec or change namespaces."""
    frames = stacks.walk(sys._getframe())[:FRAMES_READ]
    if frames and str(frames[0].f_globals.get("__name__")).startswith("multiprocessing."):
        return False
    pending = [(frame.f_code, frame.f_globals) for frame in frames]
    seen: set[int] = set()
    while pending and len(seen) < MOST_FUNCTIONS_READ:
        code, scope = pending.pop(0)
        if id(code) not in seen:
            seen.add(id(code))
            if not _NEEDS_ONE_THREAD.isdisjoint(code.co_names):
                return True
            pending += _named_by(code, scope)
    return False


def _named_by(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield the functions that `code` contains or may call, bar the standard library's, each with its globals."""
    yield from ((inner, scope) for inner in code.co_consts if type(inner) is type(code))
    named: list[Any] = [scope.get(name) for name in code.co_names]
    owners = [value for value in named if type(value) is type(sys) or issubclass(type(value), type)]
    owners += [value for value in scope.values() if type(value) is type and value.__module__ == scope.get("__name__")]
    named += [vars(owner).get(name) for owner in owners for name in code.co_names]
    for value in named:
        if type(value) is _Function and not stacks.is_standard(value.__code__.co_filename):
            yield value.__code__, value.__globals__
