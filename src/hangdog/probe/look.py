"""The answers that the supervisor can ask for, from cheap to intrusive."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import os
import sys
import time

from . import distributed, errors, family, holders, hooks, line_counts, page, plugins, stacks, subjects, wire
from .search import callbacks, reach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

main_ident = 0


def frames() -> dict[int, FrameType]:
    """The innermost frame of each thread but the calling one."""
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


def survey(request: dict[str, Any]) -> dict[str, Any]:
    """Every thread's stack. Touches none of the job's objects."""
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
        "alarm": _kernel_may_interrupt(),
        "modules": [name for name in request.get("modules", ()) if name in sys.modules],
        "handling": (hooks.attempt(_handled_by_main) or []) + (hooks.quietly(_failed_tasks) or []),
        "notes": dict(page.notes),
        "helper": _thread.get_native_id(),
        "steps": page.counters[wire.STEPS],
        "plugins": plugins.survey(request),
        "distributed": hooks.quietly(distributed.answer, request) or {},
    }


def _kernel_may_interrupt() -> bool:
    """Whether a timer is running, or a handler waits for a descriptor to be ready, so that no sender is needed."""
    by_descriptor = any(callable(_signal.getsignal(number)) for number in (_signal.SIGIO, _signal.SIGURG))
    by_timer = _signal.getitimer(_signal.ITIMER_REAL)[0] > 0 or callbacks.watchdog_armed
    return by_timer or by_descriptor or _has_a_signalling_descriptor()


def _has_a_signalling_descriptor() -> bool:
    """A notice of a folder's change, a lease or asynchronous I/O may send any signal to a descriptor's owner."""
    fcntl = sys.modules.get("fcntl")
    if fcntl is None:
        return False
    return any(hooks.attempt(fcntl.fcntl, int(fd), fcntl.F_GETOWN) for fd in os.listdir("/proc/self/fd"))


def _handled_by_main() -> list[dict[str, Any]]:
    error: Any = sys._current_exceptions().get(main_ident)
    error = error[1] if isinstance(error, tuple) else error
    return [errors.describe("handling", error)] if isinstance(error, Exception) else []


def _failed_tasks() -> list[dict[str, Any]]:
    """asyncio tells of a task's exception only once nothing refers to the task."""
    registry = getattr(sys.modules.get("asyncio.tasks"), "__dict__", {})
    tasks = list(registry.get("_scheduled_tasks") or registry.get("_all_tasks") or ())
    failed = [task for task in tasks if task._log_traceback and task._exception][:3]
    return [errors.describe("future", task._exception) for task in failed]


def inspect(request: dict[str, Any]) -> dict[str, Any]:
    """What each thread waits on and holds; for those listed under `reach`, also what they could touch."""
    sites, search_until = request["sites"], time.monotonic() + request["search_s"]

    def search(function: Callable[..., Any], *args: Any) -> Any:
        """On a starved machine it is left out, so that the rest of the answer is in time."""
        return hooks.quietly(function, *args) if time.monotonic() < search_until else None

    threads = {ident: subjects.with_variables(frame) for ident, frame in frames().items()}
    runners = subjects.running_futures(threads)
    found = {ident: _waits_and_holds(stack, sites, runners) for ident, stack in threads.items()}
    wanted = request["reach"]  # each with whether its role vouches for the libraries that it runs
    for ident, told in found.items():  # last, since it is slow enough for the threads to move meanwhile
        told["reach"] = search(reach.of_thread, threads[ident], wanted[ident]) if ident in wanted else None
    handlers = {number: each for number in _signal.valid_signals() if callable(each := _signal.getsignal(number))}
    return {
        "threads": found,
        "handlers": hooks.quietly(_reach_of_handlers, handlers),
        "handles_children": _is_the_jobs(handlers.get(_signal.SIGCHLD)),
        "callbacks": search(callbacks.search, threads, handlers.values()) if request.get("callbacks") else None,
        "runs": hooks.quietly(line_counts.of_threads, frames().values()) if request.get("runs") else None,
    }


def _waits_and_holds(stack: subjects.Frames, sites: subjects.Sites, runners: dict[int, int]) -> dict[str, Any]:
    awaited = plugins.waits(stack) + subjects.waits(stack, sites, runners)
    return {
        "at": stacks.place(stack[0][0]) if stack else None,
        "subjects": awaited,
        "holds": hooks.quietly(list, holders.holds(stack, sites, [each.get("id", 0) for each in awaited])) or [],
        "tasks": hooks.quietly(subjects.tasks, stack) or [],
    }


def _reach_of_handlers(handlers: dict[int, Any]) -> dict[str, Any]:
    """What the job's signal handlers could do. Those that ask it to end count only for what they plainly release."""
    own = {number: handler for number, handler in handlers.items() if _is_the_jobs(handler)}
    ending = reach.of_callables([own.pop(number, None) for number in (_signal.SIGTERM, _signal.SIGINT)])
    found = reach.of_callables(list(own.values()))
    return {**found, "objects": found["objects"] + ending["objects"], "guessed": bool(own)}


def _is_the_jobs(handler: Any) -> bool:
    """False for no handler, for Python's default, and for one of torch's that has no earlier one to pass on to."""
    if type(handler) is type(frames) and str(handler.__module__).startswith("torch."):
        return any(map(callable, gc.get_referents(*handler.__closure__ or ())))
    return handler is not None and handler is not _signal.default_int_handler


def socket_timeouts(request: dict[str, Any]) -> dict[str, Any]:
    """Which of these sockets the kernel times out by itself, which no system call shows."""
    return {"timed": [fd for fd in request["fds"] if hooks.attempt(_never_times_out, fd) is not True]}


def _never_times_out(fd: int) -> bool:
    if _socket.getdefaulttimeout() is not None:
        return False  # the constructor would make the job's socket non-blocking
    borrowed = _socket.socket(fileno=fd)
    try:
        options = [(_socket.SOL_SOCKET, _socket.SO_RCVTIMEO), (_socket.SOL_SOCKET, _socket.SO_SNDTIMEO)]
        if borrowed.family != _socket.AF_UNIX:
            options.append((_socket.IPPROTO_TCP, _socket.TCP_USER_TIMEOUT))
        return not any(any(borrowed.getsockopt(level, option, 16)) for level, option in options)
    finally:
        borrowed.detach()


def syscalls(request: dict[str, Any]) -> dict[str, Any]:
    """For a supervisor that Yama keeps from reading these: a process may always read its own."""
    return {"syscalls": {int(tid): hooks.attempt(_syscall, tid) for tid in os.listdir("/proc/self/task")}}


def _syscall(tid: str) -> bytes:
    with open(f"/proc/self/task/{tid}/syscall", "rb", buffering=0) as file:
        return file.read()
