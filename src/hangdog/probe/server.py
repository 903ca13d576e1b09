"""The one thread that the probe adds. It sleeps on a socket until the supervisor asks something.

It is started through `_thread`, so that `threading.enumerate()` does not show it, and with every signal
blocked, so that it never takes one meant for the job.

Its stack has a size of its own. After a fork, glibc gives a new thread the stack, and with it the id, of a lost thread
whose size fits best. If that were one of the job's, we would overwrite what the child still points to, and seem to own
its locks. This way our thread in a child gets the stack of our thread in its parent.

It takes little address space, as the job may set RLIMIT_AS: see `_without_malloc_arena`. Profilers do not see it: see
`_call_unmonitored`.

If the job closes our socket, the call that sleeps on it keeps it alive until the next request. Then we make another.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import marshal
import mmap
import os
import resource
import sys
from gc import get_threshold, set_threshold
from time import sleep

from . import calls, cuda, descriptors, dumps, hooks, look, page, sampling, taps, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LONGEST_REQUEST = 200_000
SEND_TIMEOUT_S = 2
START_WAIT_S = 1.0
EXIT_WAIT_S = 3
SETTLE_S = 0.5
# The first holds the 1,000 frames of Python's recursion limit. Remedies run torch and the job's own code.
STACK_FOR_READING, STACK_FOR_REMEDIES = (1 << 20) + (3 << 16), (8 << 20) + (3 << 16)
LESS_THAN_AN_ARENA = 48 << 20
SPARE_TOOL_IDS = (3, 4)  # those that sys.monitoring reserves for no kind of tool

stack_bytes = STACK_FOR_READING

handlers: dict[wire.RequestName, Callable[[wire.Request], dict[str, Any]]] = {
    "mend": lambda _: {},  # every request mends what the job has closed
    "survey": look.survey,
    "inspect": look.inspect,
    "calls": calls.describe,
    "syscalls": look.syscalls,
    "socket_timeouts": look.socket_timeouts,
    "sample": sampling.answer,
    "listen": taps.listen,
    "gpus": cuda.gpus,
    "native_call": cuda.native_call,
}

# Taken now, because gevent and eventlet replace them later.
_start_thread, _allocate_lock, _stack_size = _thread.start_new_thread, _thread.allocate_lock, _thread.stack_size

_request = mmap.mmap(-1, LONGEST_REQUEST, mmap.MAP_PRIVATE)  # so that waiting for one needs no malloc
_owned: descriptors.Owned | None = None
_busy = _allocate_lock()
_job_thresholds: tuple[int, ...] | None = None
_of_thread = _thread._local()
_has_retired = False


class _FirstThread:
    """Ends hangdog's thread when the process's first thread ends without ending Python.

    That happens in a child that a side thread forked. Such a process exits only once it has no thread left.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        global _has_retired
        if not is_finalizing() and self._pid == os.getpid():
            _has_retired = True
            hooks.attempt(_with_socket, lambda channel: channel.shutdown(_socket.SHUT_RDWR))


def supervisor_lives(address: str) -> bool:
    """Return whether a Unix socket of this user's accepts connections at `address`, which shows a live supervisor."""
    knock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        descriptors.check_owner(address)
        return knock.connect_ex(address) == 0
    except OSError:
        return False
    finally:
        knock.close()


def start(address: str) -> None:
    """Start the hidden thread that answers the supervisor's requests on a Unix socket at `address`."""
    _listen(address)
    if _thread.get_native_id() == os.getpid():
        _of_thread.end = _FirstThread()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    jobs_stack_size = _stack_size(stack_bytes)
    jobs_limit = hooks.attempt(_without_malloc_arena)
    try:
        waiting = _allocate_lock()
        waiting.acquire()
        _start_thread(_call_unmonitored, (lambda: _serve(address, _busy, waiting.release),))
        # Until it has run once, the supervisor could not tell it from a thread of the job's.
        waiting.acquire(timeout=START_WAIT_S)
    except RuntimeError:
        _close()
        raise
    finally:
        if jobs_limit:
            resource.setrlimit(resource.RLIMIT_AS, jobs_limit)
        _stack_size(jobs_stack_size)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _without_malloc_arena() -> tuple[int, int] | None:
    """Lower RLIMIT_AS so that a new thread gets no malloc arena, and return the limits to restore, if any.

    glibc reserves 64 MiB for one at a thread's first malloc. If that fails it does without, and tries again at the
    next, which is when the thread gets its first request. The limit is left alone if any other thread could meet it.
    """
    with open("/proc/self/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b") ")[2].split()
    threads, lowered = int(fields[17]), int(fields[20]) + LESS_THAN_AN_ARENA
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if threads > 1 or 0 <= soft < lowered:
        return None
    resource.setrlimit(resource.RLIMIT_AS, (lowered, hard))
    return soft, hard


def _call_unmonitored(function: Callable[[], None]) -> None:
    """Call `function` where `sys.monitoring` reports nothing of this thread: inside one of its own callbacks.

    From Python 3.12, cProfile gets the calls of all threads, and takes them for those of one.
    """
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = next((each for each in SPARE_TOOL_IDS if monitoring and monitoring.get_tool(each) is None), None)
    if tool is None:
        return function()

    def trigger() -> None:
        pass

    def callback(*_: object) -> None:
        monitoring.set_local_events(tool, trigger.__code__, 0)
        monitoring.register_callback(tool, monitoring.events.PY_START, None)
        monitoring.free_tool_id(tool)
        function()

    monitoring.use_tool_id(tool, "hangdog")
    monitoring.register_callback(tool, monitoring.events.PY_START, callback)
    monitoring.set_local_events(tool, trigger.__code__, monitoring.events.PY_START)
    return trigger()


def stop() -> None:
    """Stop answering the supervisor at exit: a thread that is inside torch when the interpreter ends aborts it."""
    _busy.acquire(timeout=EXIT_WAIT_S)


def detach() -> None:
    """In a forked child, drop the socket and the lock that the parent uses to answer the supervisor."""
    global _busy, _has_retired
    _resume_collection()
    _busy, _has_retired = _allocate_lock(), False
    _close()


def _listen(address: str) -> None:
    global _owned
    descriptors.check_owner(address)
    descriptors.remove(address)
    _owned = descriptors.set_aside(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM).detach())
    _with_socket(lambda channel: channel.bind(address))


def _close() -> None:
    global _owned
    closing, _owned = _owned, None
    if closing:
        closing.close()


def _has_socket() -> bool:
    return _owned is not None and _owned.intact()


def _with_socket(action: Callable[[Any], Any]) -> Any:
    """Call `action` with a temporary socket object for hangdog's descriptor, which no finalizer can then close."""
    if _owned is None or not _owned.intact():
        raise OSError("the job closed our socket")
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, _owned.fd)
    try:
        channel.settimeout(None)
        return action(channel)
    finally:
        channel.detach()


def _serve(address: str, busy: Any, on_waiting: Callable[[], None]) -> None:
    try:
        page.counters[wire.HELPER_TID] = _thread.get_native_id()
        _serve_one(address, busy, on_waiting)
        while not _has_retired:
            _serve_one(address, busy, None)
        _close()
    except BaseException as error:
        _resume_collection()
        hooks.count_failure("its thread", type(error).__name__)
        _close()


def _serve_one(address: str, busy: Any, on_waiting: Callable[[], None] | None) -> None:
    """Answer the supervisor's next request, after replacing any of hangdog's descriptors that the job has closed."""
    try:
        size, asker = _with_socket(lambda channel: _receive(channel, on_waiting))
    except OSError:
        _resume_collection()
        if _has_socket():
            raise
        sleep(SETTLE_S)  # the job is closing descriptors right now, and may count on the numbers that it gets next
        _listen(address)
        return
    if _has_retired:
        return
    with busy:
        if not _has_socket():
            _listen(address)
        _pause_collection()
        hooks.quietly(dumps.point_at, page.usable_file())
        reply = _answer(_request[:size])
        if asker:
            hooks.attempt(_send, reply, asker)  # it may have given up


def _answer(data: bytes) -> bytes:
    """Return the reply to a request. If its handler fails, the reply says so."""
    ask = "unreadable"
    try:
        request = marshal.loads(data)
        ask = request["ask"]
        return wire.encode(handlers[request["ask"]](request))
    except Exception as error:
        hooks.count_failure(f"the {ask} request", type(error).__name__)
        return wire.encode({"failed": type(error).__name__})


def _receive(channel: Any, on_waiting: Callable[[], None] | None) -> Any:
    if on_waiting:
        on_waiting()
    else:  # at the last moment: a collection is overdue by now, and the next new object would set it off here
        _resume_collection()
    return channel.recvfrom_into(_request)


def _send(reply: bytes, asker: str) -> None:
    def send(channel: Any) -> None:
        channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, SEND_TIMEOUT_S.to_bytes(16, "little"))
        for start in range(0, len(reply) + 1, wire.CHUNK):
            channel.sendto(reply[start : start + wire.CHUNK], asker)

    _with_socket(send)


def install() -> None:
    """Hide from the job that the collector is paused during a request, and keep what the job sets meanwhile."""
    hooks.replace(gc, "get_threshold", lambda: _job_thresholds or get_threshold())
    hooks.observe(gc, "set_threshold", after=_forget_thresholds)


def _pause_collection() -> None:
    """Put off garbage collection: one that our allocations set off would run the job's finalizers on this thread."""
    global _job_thresholds
    _job_thresholds = get_threshold()
    set_threshold(0)


def _resume_collection() -> None:
    if _job_thresholds and get_threshold()[0] == 0:
        set_threshold(*_job_thresholds)
    _forget_thresholds()


def _forget_thresholds(*_: object) -> None:
    global _job_thresholds
    _job_thresholds = None
