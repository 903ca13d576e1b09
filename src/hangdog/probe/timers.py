"""Tells whether the kernel or faulthandler may interrupt this process with no sender's help."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_watchdog_armed = False


def install() -> None:
    hooks.after_import("faulthandler", _watch_watchdog)


def any_armed() -> bool:
    """Return whether a timer is running, or a signal is to come when a descriptor is ready."""
    by_descriptor = any(callable(_signal.getsignal(number)) for number in (_signal.SIGIO, _signal.SIGURG))
    by_timer = _signal.getitimer(_signal.ITIMER_REAL)[0] > 0 or _watchdog_armed
    return by_timer or by_descriptor or _has_a_signalling_descriptor()


def _has_a_signalling_descriptor() -> bool:
    """Return whether a descriptor has an owner, whom a lease, asynchronous I/O or a folder's change would signal."""
    fcntl = sys.modules["fcntl"]
    return any(hooks.attempt(fcntl.fcntl, int(fd), fcntl.F_GETOWN) for fd in os.listdir("/proc/self/fd"))


def _watch_watchdog(module: Any) -> None:
    """Note when faulthandler is told to end the process later. Its native thread looks like any other."""
    start = module.dump_traceback_later

    def observed(*args: Any, **kwargs: Any) -> None:
        try:
            start(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        _arm(bool(kwargs.get("exit") or any(args[3:])))

    hooks.replace(module, "dump_traceback_later", observed)
    hooks.observe(module, "cancel_dump_traceback_later", after=lambda _: _arm(False))


def _arm(armed: bool) -> None:
    global _watchdog_armed
    _watchdog_armed = armed
