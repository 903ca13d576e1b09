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
    """Return whether an alarm or faulthandler's exit timer is set, or a file descriptor may signal this process."""
    by_descriptor = any(callable(_signal.getsignal(number)) for number in (_signal.SIGIO, _signal.SIGURG))
    by_timer = _signal.getitimer(_signal.ITIMER_REAL)[0] > 0 or _watchdog_armed
    return by_timer or by_descriptor or _has_a_signalling_descriptor()


def _has_a_signalling_descriptor() -> bool:
    """Return whether an open file descriptor is set to send a signal, as for a lease or asynchronous I/O."""
    fcntl = sys.modules["fcntl"]
    # The listing needs a descriptor itself, so it fails just when all of them are in use.
    in_use = hooks.attempt(os.listdir, "/proc/self/fd") or range(os.sysconf("SC_OPEN_MAX"))
    return any(hooks.attempt(fcntl.fcntl, int(fd), fcntl.F_GETOWN) for fd in in_use)


def _watch_watchdog(module: Any) -> None:
    """Patch faulthandler to record whether it is set to end the process later, which its thread does not show."""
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
