"""The one thread that the probe adds. It sleeps on a socket until the supervisor asks something.

It is started through `_thread`, so that `threading.enumerate()` does not show it, and with every signal
blocked, so that it never takes one meant for the job.

Its stack has a size of its own. After a fork, glibc gives a new thread the stack, and with it the id, of a lost thread
whose size fits best. If that were one of the job's, we would overwrite what the child still points to, and seem to own
its locks. This way the helper of a child gets the stack of its parent's helper.

If the job closes our socket, the call that sleeps on it keeps it alive until the next request. Then we make another.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import marshal
from time import sleep

from . import cuda, descriptors, dumps, hooks, look, page, taps, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LONGEST_REQUEST = 200_000
SEND_TIMEOUT_S = 2
START_WAIT_S = 0.1
EXIT_WAIT_S = 3
SETTLE_S = 0.5
STACK_BYTES = (8 << 20) + (3 << 16)

handlers: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "mend": lambda _: {},  # every request mends what the job has closed
    "survey": look.survey,
    "inspect": look.inspect,
    "syscalls": look.syscalls,
    "socket_timeouts": look.socket_timeouts,
    "listen": taps.listen,
    "gpus": cuda.gpus,
    "native_call": cuda.native_call,
}

# Taken now, because gevent and eventlet replace them later.
_start_thread, _allocate_lock, _stack_size = _thread.start_new_thread, _thread.allocate_lock, _thread.stack_size

_owned: descriptors.Owned | None = None
_busy = _allocate_lock()
_job_thresholds: tuple[int, ...] | None = None


def supervisor_lives(address: str) -> bool:
    """Whether somebody has a socket at the supervisor's address."""
    knock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        return knock.connect_ex(address) == 0
    finally:
        knock.close()


def start(address: str) -> None:
    """Start the thread, with a socket at `address`."""
    _listen(address)
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    jobs_stack_size = _stack_size(STACK_BYTES)
    _busy.acquire()
    try:
        _start_thread(_serve, (address, _busy))
    except BaseException:
        _busy.release()
        _close()
        raise
    finally:
        _stack_size(jobs_stack_size)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    # Until it has run once, the supervisor could not tell it from a thread of the job's.
    if _busy.acquire(timeout=START_WAIT_S):
        _busy.release()


def stop() -> None:
    """Keep it out of Python from here on: a thread that is inside torch when the interpreter ends aborts it."""
    _busy.acquire(timeout=EXIT_WAIT_S)


def detach() -> None:
    """Let go of what belonged to the parent's helper, in a forked child."""
    global _busy
    _resume_collection()
    _busy = _allocate_lock()
    _close()


def _listen(address: str) -> None:
    global _owned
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
    """The result of `action(socket)`. The descriptor is only lent to that object, so that no finalizer closes it."""
    if _owned is None or not _owned.intact():
        raise OSError("the job closed our socket")
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, _owned.fd)
    try:
        channel.settimeout(None)
        return action(channel)
    finally:
        channel.detach()


def _serve(address: str, busy: Any) -> None:
    try:
        page.counters[wire.HELPER_TID] = _thread.get_native_id()
        busy.release()
        while True:
            _serve_one(address, busy)
    except BaseException as error:
        _resume_collection()
        hooks.count_failure("its thread", type(error).__name__)
        _close()


def _serve_one(address: str, busy: Any) -> None:
    """Answer the next request, after replacing any descriptor that the job has closed."""
    try:
        request, asker = _with_socket(_receive)
    except OSError:
        _resume_collection()
        if _has_socket():
            raise
        sleep(SETTLE_S)  # the job is closing descriptors right now, and may count on the numbers that it gets next
        _listen(address)
        return
    with busy:
        if not _has_socket():
            _listen(address)
        _pause_collection()
        hooks.quietly(dumps.mend)
        reply = _answer(request)
        if asker:
            hooks.attempt(_send, reply, asker)  # it may have given up


def _answer(data: bytes) -> bytes:
    """The reply to a request. If its handler fails, the reply says so."""
    ask = "unreadable"
    try:
        request = marshal.loads(data)
        ask = request["ask"]
        return marshal.dumps(handlers[ask](request), wire.MARSHAL_VERSION)
    except Exception as error:
        hooks.count_failure(f"the {ask} request", type(error).__name__)
        return marshal.dumps({"failed": type(error).__name__}, wire.MARSHAL_VERSION)


def _receive(channel: Any) -> Any:
    _resume_collection()  # at the last moment: one is overdue by now, and the next new object would set it off here
    return channel.recvfrom(LONGEST_REQUEST)


def _send(reply: bytes, asker: str) -> None:
    def send(channel: Any) -> None:
        channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, SEND_TIMEOUT_S.to_bytes(16, "little"))
        for start in range(0, len(reply) + 1, wire.CHUNK):
            channel.sendto(reply[start : start + wire.CHUNK], asker)

    _with_socket(send)


def _pause_collection() -> None:
    """Put off garbage collection: one that our allocations set off would run the job's finalizers on this thread."""
    global _job_thresholds
    _job_thresholds = gc.get_threshold()
    gc.set_threshold(0)


def _resume_collection() -> None:
    global _job_thresholds
    if _job_thresholds and gc.get_threshold()[0] == 0:
        gc.set_threshold(*_job_thresholds)
    _job_thresholds = None
