"""Answers the supervisor's questions about this process's threads, from the cheap to the costly."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import os
import sys
import time

from . import (
    distributed,
    errors,
    family,
    futex,
    holders,
    hooks,
    line_counts,
    page,
    plugins,
    polling,
    stacks,
    subjects,
    timers,
    wire,
)
from .search import callbacks, ownership, reach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType
    from typing import Any

SEARCH_CPU_S = 1.0  # for all the searches of one look

main_ident = 0


def frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread but the calling one, keyed by thread ident."""
    collecting = gc.isenabled()
    gc.disable()  # a collection inside this call can deadlock Python 3.11
    try:
        found = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    del found[_thread.get_ident()]
    return found


def known_threads() -> dict[int, Any]:
    return dict(getattr(sys.modules.get("threading"), "_active", {}))


def survey(request: wire.Request) -> dict[str, Any]:
    """Return every thread's stack and the events recorded in this process, without touching the job's objects."""
    hooks.quietly(errors.record_uncaught)
    known, started = known_threads(), dict(family.threads)
    threads = []
    for ident, frame in frames().items():
        thread = known.get(ident)
        tid = os.getpid() if ident == main_ident else getattr(thread, "_native_id", None)
        threads.append(
            {
                "ident": ident,
                "tid": tid,
                "name": stacks.text(getattr(thread, "_name", "")),
                "stack": stacks.capture(frame),
                "origin": started.pop(tid or 0, {}).get("origin", []),
            }
        )
    return {
        "threads": threads,
        "ended_threads": list(started.values())[-8:],
        "children": dict(family.children),
        "prepared_children": list(family.prepared),
        "alarm": timers.any_armed(),
        "modules": [name for name in request.get("modules", ()) if name in sys.modules],
        "handling": (hooks.attempt(_handled_by_main) or []) + (hooks.quietly(_failed_tasks) or []),
        "notes": dict(page.notes),
        "helper": _thread.get_native_id(),
        "steps": page.counters[wire.STEPS],
        "plugins": plugins.survey(request),
        "distributed": hooks.quietly(distributed.answer, request) or {},
    }


def _handled_by_main() -> list[dict[str, Any]]:
    error: Any = sys._current_exceptions().get(main_ident)
    error = error[1] if isinstance(error, tuple) else error
    return [errors.describe("handling", error)] if isinstance(error, Exception) else []


def _failed_tasks() -> list[dict[str, Any]]:
    """Describe the exceptions of failed asyncio tasks, which asyncio reports only once nothing refers to the task."""
    registry = getattr(sys.modules.get("asyncio.tasks"), "__dict__", {})
    tasks = list(registry.get("_scheduled_tasks") or registry.get("_all_tasks") or ())
    failed = [task for task in tasks if task._log_traceback and task._exception][:3]
    return [errors.describe("future", task._exception) for task in failed]


def inspect(request: wire.Request) -> dict[str, Any]:
    """Return what each thread waits on and the locks it holds and, if that is requested, the objects it can use."""
    threads = {ident: subjects.with_variables(frame) for ident, frame in frames().items()}
    handlers = {number: each for number in _signal.valid_signals() if callable(each := _signal.getsignal(number))}
    runners = subjects.running_futures(threads)
    found = {
        ident: _waits_and_holds(stack, request["sites"], runners, handlers.values() if ident == main_ident else None)
        for ident, stack in threads.items()
    }
    cpu_limit, time_limit = time.thread_time() + SEARCH_CPU_S, time.monotonic() + request["search_s"]

    def search(function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, or None if this request's time budget is used up, as on a starved machine."""
        in_time = time.thread_time() < cpu_limit and time.monotonic() < time_limit
        return hooks.quietly(function, *args) if in_time else None

    handed = search(_search_callbacks, threads) if request.get("callbacks") else None
    wanted = request["reach"]  # each with whether only its nearest objects are searched
    for ident, told in found.items():  # last, since it is slow enough for the threads to move meanwhile
        told["reach"] = search(reach.of_thread, threads[ident], wanted[ident]) if ident in wanted else None
    return {
        "threads": found,
        "handlers": hooks.quietly(_reach_of_handlers, handlers),
        "handles_children": _is_the_jobs(handlers.get(_signal.SIGCHLD)),
        "callbacks": handed,
        "runs": hooks.quietly(line_counts.of_threads, frames().values()) if request.get("runs") else None,
    }


def _waits_and_holds(
    stack: subjects.Frames, sites: subjects.Sites, runners: dict[int, int], handlers: Iterable[Any] | None
) -> dict[str, Any]:
    """Return a thread's line, what it waits on, its locks and asyncio tasks. Only the main thread has `handlers`."""
    depth = None if handlers is None else subjects.handler_depth(stack, handlers)
    current = stack[:depth]  # the wait that a handler has interrupted is not the thread's wait
    awaited = plugins.waits(current) + subjects.waits(current, sites, runners)
    return {
        "at": stacks.place(stack[0][0]) if stack else None,
        "in_handler": depth is not None,
        "subjects": awaited,
        "holds": hooks.quietly(list, holders.holds(stack, sites, [each.get("id", 0) for each in awaited])) or [],
        "tasks": hooks.quietly(subjects.tasks, stack) or [],
    }


def _search_callbacks(threads: dict[int, subjects.Frames]) -> dict[str, Any]:
    """Find the user's callbacks that could end a wait. A forked child searches only running modules, to copy less."""
    every_frame = [pair for stack in threads.values() for pair in stack]
    in_use = {id(frame.f_globals): frame.f_globals for frame, _ in every_frame}.values()
    own = [scope for scope in in_use if ownership.of_scope(scope) == ownership.OWN]
    return callbacks.search(every_frame, own if "fork" in page.notes else ownership.own_modules())


def _reach_of_handlers(handlers: dict[int, Any]) -> dict[str, Any]:
    """Return the locks, queues and files that the job's signal handlers can use, and if they can end the process.
    Handlers of SIGTERM and SIGINT count only for their locks and queues."""
    own = {number: handler for number, handler in handlers.items() if _is_the_jobs(handler)}
    ending = reach.of_callables([own.pop(number, None) for number in (_signal.SIGTERM, _signal.SIGINT)])
    found = reach.of_callables(list(own.values()))
    is_hooked = bool(own) or polling.may_run_the_jobs_code()
    return {**found, "objects": found["objects"] + ending["objects"], "guessed": is_hooked}


def _is_the_jobs(handler: Any) -> bool:
    """Return whether a signal handler is the job's own: not Python's default, nor torch's with none behind it."""
    if type(handler) is type(frames) and str(handler.__module__).startswith("torch."):
        return any(map(callable, gc.get_referents(*handler.__closure__ or ())))
    return handler is not None and handler is not _signal.default_int_handler


def socket_timeouts(request: wire.Request) -> dict[str, Any]:
    """Return which of the requested sockets may have a time-out set in the kernel, which no system call shows."""
    return {"timed": [fd for fd in request["fds"] if hooks.attempt(_never_times_out, fd) is not True]}


def _never_times_out(fd: int) -> bool:
    if _socket.getdefaulttimeout() is not None:
        return False  # the constructor would make the job's socket non-blocking
    borrowed = _socket.socket(fileno=fd)
    try:
        options = [(_socket.SOL_SOCKET, _socket.SO_RCVTIMEO), (_socket.SOL_SOCKET, _socket.SO_SNDTIMEO)]
        if borrowed.family != _socket.AF_UNIX:
            options += [(_socket.IPPROTO_TCP, _socket.TCP_USER_TIMEOUT), (_socket.SOL_SOCKET, _socket.SO_KEEPALIVE)]
        return not any(any(borrowed.getsockopt(level, option, 16)) for level, option in options)
    finally:
        borrowed.detach()


def syscalls(request: wire.Request) -> dict[str, Any]:
    """Return each thread's current system call, for when ptrace rules keep the supervisor from reading /proc."""
    texts = {int(tid): hooks.attempt(_syscall, tid) for tid in os.listdir("/proc/self/task")}
    return {"syscalls": texts, "time_left": {tid: futex.time_left("self", text or b"") for tid, text in texts.items()}}


def _syscall(tid: str) -> bytes:
    with open(f"/proc/self/task/{tid}/syscall", "rb", buffering=0) as file:
        return file.read()
