"""The one thread that the probe adds. It sleeps on a socket until the supervisor asks something.

It is started through `_thread`, so that `threading.enumerate()` does not show it, and with every signal
blocked, so that it never takes one meant for the job.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import marshal

from . import cuda, hooks, look, page, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LONGEST_REQUEST = 200_000
SEND_TIMEOUT_S = 2
START_WAIT_S = 0.1
EXIT_WAIT_S = 3

handlers: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "survey": look.survey,
    "inspect": look.inspect,
    "syscalls": look.syscalls,
    "socket_timeouts": look.socket_timeouts,
    "gpus": cuda.gpus,
    "native_call": cuda.native_call,
}

# Taken now, because gevent and eventlet replace them later.
_start_thread, _allocate_lock = _thread.start_new_thread, _thread.allocate_lock

_owned: page.Owned | None = None
_busy = _allocate_lock()
_job_thresholds: tuple[int, ...] | None = None


def supervisor_lives(address: str) -> bool:
    knock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        return knock.connect_ex(address) == 0
    finally:
        knock.close()


def start(address: str) -> None:
    global _owned
    page.remove(address)
    _owned = page.set_aside(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM).detach())
    _with_socket(_owned, lambda channel: channel.bind(address))
    _busy.acquire()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _start_thread(_serve, (_owned, _busy))
    except BaseException:
        _busy.release()
        raise
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    # Until it has run once, the supervisor could not tell it from a thread of the job's.
    if _busy.acquire(timeout=START_WAIT_S):
        _busy.release()


def stop() -> None:
    """Keep it out of Python from here on: a thread that is inside torch when the interpreter ends aborts it."""
    _busy.acquire(timeout=EXIT_WAIT_S)


def detach() -> None:
    """Let go of what belonged to the parent's helper, in a forked child."""
    global _owned, _busy
    _resume_collection()
    _busy = _allocate_lock()
    if _owned:
        _owned.close()
    _owned = None


def _with_socket(owned: page.Owned, action: Callable[[Any], Any]) -> Any:
    """The descriptor is lent to a socket object for one call, so that no finalizer ever closes it."""
    if not owned.intact():
        raise OSError("the job closed our socket")
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, owned.fd)
    try:
        channel.settimeout(None)
        return action(channel)
    finally:
        channel.detach()


def _serve(owned: page.Owned, busy: Any) -> None:
    try:
        page.counters[wire.HELPER_TID] = _thread.get_native_id()
        busy.release()
        while True:
            request, asker = _with_socket(owned, lambda channel: channel.recvfrom(LONGEST_REQUEST))
            with busy:
                reply = _answer(request)
            hooks.attempt(_send, owned, reply, asker)  # the asker may have given up
    except BaseException:
        return


def _answer(data: bytes) -> bytes:
    _pause_collection()
    ask = "unreadable"
    try:
        request = marshal.loads(data)
        ask = request["ask"]
        return marshal.dumps(handlers[ask](request), wire.MARSHAL_VERSION)
    except Exception as error:
        hooks.count_failure(f"the {ask} request", type(error).__name__)
        return marshal.dumps({"failed": type(error).__name__}, wire.MARSHAL_VERSION)
    finally:
        _resume_collection()


def _send(owned: page.Owned, reply: bytes, asker: str) -> None:
    def send(channel: Any) -> None:
        channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, SEND_TIMEOUT_S.to_bytes(16, "little"))
        for start in range(0, len(reply) + 1, wire.CHUNK):
            channel.sendto(reply[start : start + wire.CHUNK], asker)

    _with_socket(owned, send)


def _pause_collection() -> None:
    """A collection set off by our allocations would run the job's finalizers on this thread."""
    global _job_thresholds
    _job_thresholds = gc.get_threshold()
    gc.set_threshold(0)


def _resume_collection() -> None:
    global _job_thresholds
    if _job_thresholds and gc.get_threshold()[0] == 0:
        gc.set_threshold(*_job_thresholds)
    _job_thresholds = None
