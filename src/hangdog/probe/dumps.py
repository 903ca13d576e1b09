"""Lends faulthandler a file, so that it can print a stack at a fatal signal, or while another thread holds the GIL.

faulthandler writes to a bare number from inside a signal handler, where nothing can be checked, and the job may use
that number, our signal or faulthandler itself. So we track what is still ours:

- faulthandler holds on to the file object that it was last given. While ours lives, the setting is ours to change.
- The number is checked after `os.closerange` and `os.dup2`, and the supervisor checks it from outside every second
  and before each signal. Once it is lost, faulthandler is pointed at no file until the helper has opened a new one.
- The page says whether the signal's handler is still ours.

Rejected: turning faulthandler off, which would also remove any handler that native code has put over it; and wrapping
`os.close`, which finalizers call and classes keep as an attribute.

Holes: a fatal signal in the half second after `os.close` or native code freed our number and a file got it; and native
code that takes our signal and neither of its neighbours (see `collect/signalled.py`).
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _weakref
import faulthandler
import os
from faulthandler import disable, enable, is_enabled, register

from . import descriptors, hooks, page, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NO_FILE = 2**31 - 2  # the highest that faulthandler takes, and above any limit on descriptors

_path = ""
_file: descriptors.Owned | None = None
_lent: dict[str, Any] = {}  # a weak reference to the stream that faulthandler has for "fatal" and for "signal"


class _Stream:
    """All that faulthandler asks of a file."""

    def fileno(self) -> int:
        return _file.fd if _file else NO_FILE

    def flush(self) -> None:
        pass


def install() -> None:
    """Take those signals that nobody handles yet, and start to watch for the job taking anything over."""
    with open("/proc/self/status", "rb", buffering=0) as status:
        caught = int(status.read().partition(b"\nSigCgt:")[2].split()[0], 16)
    if not is_enabled() and not caught >> (_signal.SIGSEGV - 1) & 1:
        enable(_new_stream("fatal"))
    if not caught >> (wire.DUMP_SIGNAL - 1) & 1:
        hooks.attempt(_take_signal)  # only the main thread may
    _publish()
    hooks.observe(os, "closerange", after=_check_file)
    hooks.observe(os, "dup2", after=_check_file)
    hooks.observe(_signal, "signal", _handler_changes)
    hooks.observe(faulthandler, "register", after=_publish)
    hooks.replace(faulthandler, "is_enabled", lambda: is_enabled() and not _our_stream("fatal"))
    hooks.replace(faulthandler, "disable", lambda: False if _our_stream("fatal") else disable())


def create(path: str) -> None:
    """Give this process a dump file of its own."""
    global _path
    _path = path
    descriptors.remove(path)
    mend()


def detach() -> None:
    """Let go of the parent's file, in a forked child, which keeps the handlers."""
    global _path
    inherited, _path = _file, ""
    _point_at(None)
    if inherited:
        inherited.close()


def mend() -> None:
    """Open the file if it is not open. If that fails, the process does without."""
    global _path
    if _path and not (_file and _file.intact()):
        _point_at(None)
        try:
            _point_at(descriptors.set_aside(os.open(_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)))
        except OSError:
            _path = ""
            _publish()
            raise


def _take_signal() -> None:
    _signal.signal(wire.DUMP_SIGNAL, _signal.SIG_IGN)  # what faulthandler falls back to at exit
    register(wire.DUMP_SIGNAL, _new_stream("signal"), all_threads=False)  # all threads: crashes a busy process


def _new_stream(use: str) -> Any:
    stream = _Stream()
    _lent[use] = _weakref.ref(stream)
    return stream


def _our_stream(use: str) -> Any:
    """Our stream for "fatal" or "signal"; None once the job has made that setting its own."""
    reference = _lent.get(use)
    return reference and reference()


def _point_at(file: descriptors.Owned | None) -> None:
    """Neither call touches a signal's handler: faulthandler only reads the number again."""
    global _file
    _file = file
    if stream := _our_stream("fatal"):
        enable(stream)
    if stream := _our_stream("signal"):
        register(wire.DUMP_SIGNAL, stream, all_threads=False)
    _publish()


def _publish(*_: object) -> None:
    page.counters[wire.DUMP_FD] = _file.fd if _file else wire.LOST if _path else 0
    page.counters[wire.OWNS_SIGNAL] = int(bool(_our_stream("signal")))


def _check_file(*_: object) -> None:
    if _file and not _file.intact():
        _point_at(None)


def _handler_changes(number: object = None, *_: object) -> None:
    if number == wire.DUMP_SIGNAL:
        _lent.pop("signal", None)
        _publish()
