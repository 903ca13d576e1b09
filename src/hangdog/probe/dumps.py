"""Lends faulthandler the page's file, so that a fatal signal leaves the stack of the thread that got it.

faulthandler writes to a bare number from inside a signal handler, where nothing can be checked, and the job may use
that number or faulthandler itself. So we track what is still ours:

- faulthandler holds on to the file object that it was last given. While ours lives, the setting is ours to change.
- The number is checked after `os.closerange` and `os.dup2`, and the supervisor checks it from outside as it polls.
  Once it is lost, faulthandler is pointed at no file until the probe's thread has opened the page again.

Rejected: turning faulthandler off, which would also remove any handler that native code has put over it; and wrapping
`os.close`, which finalizers call and classes keep as an attribute.

The hole: a fatal signal in the two seconds after `os.close` or native code freed our number and a file got it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _weakref
import faulthandler
import os
from faulthandler import disable, enable, is_enabled

from . import descriptors, hooks, page, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NO_FILE = 2**31 - 2  # the highest that faulthandler takes, and above any limit on descriptors

_file: descriptors.Owned | None = None
_lent: Any = None  # a weak reference to the stream that we gave faulthandler


class _Stream:
    """A file object with just the methods that faulthandler calls."""

    def fileno(self) -> int:
        return _file.fd if _file else NO_FILE

    def flush(self) -> None:
        pass


def install() -> None:
    """Enable faulthandler unless a crash handler is set already, and make it look disabled to the job."""
    global _lent
    with open("/proc/self/status", "rb", buffering=0) as status:
        caught = int(status.read().partition(b"\nSigCgt:")[2].split()[0], 16)
    if not is_enabled() and not caught & 1 << (_signal.SIGSEGV - 1):
        stream = _Stream()
        _lent = _weakref.ref(stream)
        enable(stream)
    hooks.observe(os, "closerange", after=_check_file)
    hooks.observe(os, "dup2", after=_check_file)
    hooks.replace(faulthandler, "is_enabled", lambda: is_enabled() and not _our_stream())
    hooks.replace(faulthandler, "disable", lambda: False if _our_stream() else disable())


def point_at(file: descriptors.Owned | None) -> None:
    """Make faulthandler write its crash dumps to this file, or nowhere. No signal handler is set by this."""
    global _file
    _file = file
    if stream := _our_stream():
        enable(stream)
    page.counters[wire.DUMP_FD] = file.fd if file else wire.LOST


def _our_stream() -> Any:
    """Return the stream that we gave faulthandler, or None once the job has given it another."""
    return _lent and _lent()


def _check_file(*_: object) -> None:
    if _file and not _file.intact():
        point_at(None)
