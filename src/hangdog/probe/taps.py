"""Listens to what a quiet process prints and to its progress bars, so that work can be told from a stall.

The job's output does not pass through the supervisor, and only the writer knows which thread a line is from. A tap is
put in when the supervisor asks, which it does well into a quiet, and takes itself out once the asking has stopped. So
a job that makes progress never has one.
"""

from __future__ import annotations

import _io
import _thread
import sys
from time import monotonic

from . import hooks, progress, stacks, wire
from .objects import attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LEASE_S = 20.0
TEXT_KEPT = 4000  # characters of each thread
MOST_KEPT = 256  # threads, and bars
NEARLY_DONE = 0.9

_until = 0.0
_tapped: set[tuple[int, str]] = set()
_printed: dict[int, str] = {}  # by the kernel's thread id
_advanced: dict[int, float] = {}  # likewise: when it last took a bar further
_bars: dict[object, tuple[float, float]] = {}  # by its total: the last count, and the highest


def listen(request: wire.Request) -> dict[str, Any]:
    """Return each thread's output since the last request, and the seconds since it advanced a progress bar."""
    global _until
    now = monotonic()
    if now > _until:
        for table in (_printed, _advanced, _bars):
            table.clear()
    _until = now + LEASE_S
    for stream in (sys.__stdout__, sys.__stderr__):  # whatever replaces these writes to them in the end
        if type(stream) is _io.TextIOWrapper:
            _tap(stream, "write", _wrote)
    for module, name, method, note in _BAR_METHODS:
        if isinstance(kind := attribute(sys.modules.get(module), name), type):
            _tap(kind, method, note)
    return {
        "printed": {tid: stacks.text(_printed.pop(tid, "")) for tid in list(_printed)},
        "bars": {tid: now - _advanced.pop(tid, now) for tid in list(_advanced)},
    }


def _tap(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Wrap a method so that `note` gets the arguments of each call, until the supervisor stops asking."""
    key, own = (id(owner), name), vars(owner).get(name)
    if key in _tapped:
        return

    def remove() -> None:
        if vars(owner).get(name) is tap:  # otherwise the job has wrapped it in turn, and it stays
            _tapped.discard(key)
            setattr(owner, name, own) if own else delattr(owner, name)

    tap = _around(getattr(owner, name), note, remove)
    _tapped.add(key)
    hooks.replace(owner, name, tap)


def _around(original: Any, note: Any, remove: Any) -> Any:
    def tap(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        if monotonic() < _until:
            hooks.quietly(note, *args)
        else:
            hooks.attempt(remove)  # another thread may be doing the same
        return result

    return tap


def install() -> None:
    progress.never_compile(_around(None, None, None).__code__)


def _wrote(text: str) -> None:
    tid = _thread.get_native_id()
    if tid in _printed or len(_printed) < MOST_KEPT:
        _printed[tid] = (_printed.get(tid, "") + text[-TEXT_KEPT:])[-TEXT_KEPT:]


def _tqdm_updated(bar: Any, amount: Any = 1) -> None:
    if not attribute(bar, "disable"):
        _reached(attribute(bar, "n"), attribute(bar, "total"))
    elif type(amount) in (int, float) and amount > 0:  # a bar that is switched off keeps no count
        _note_advance()


def _rich_updated(display: Any, task_id: Any = None, *_: object) -> None:
    task = attribute(display, "_tasks").get(task_id)
    _reached(attribute(task, "completed"), attribute(task, "total"))


def _reached(count: Any, total: Any) -> None:
    """Record a progress bar's count as progress if it is a new high, so that a retry from zero does not count."""
    if type(count) not in (int, float) or type(total) not in (int, float, type(None)):
        return
    last, highest = _bars.pop(total, (0, 0))
    if count < last and last + 1 >= NEARLY_DONE * (total or 0):
        highest = 0
    if count > highest:
        _note_advance()
    if len(_bars) >= MOST_KEPT:
        _bars.clear()
    _bars[total] = (count, max(count, highest))


def _note_advance() -> None:
    if len(_advanced) >= MOST_KEPT:
        _advanced.clear()
    _advanced[_thread.get_native_id()] = monotonic()


_BAR_METHODS: tuple[tuple[str, str, str, Callable[..., None]], ...] = (
    ("tqdm.std", "tqdm", "update", _tqdm_updated),
    ("rich.progress", "Progress", "advance", _rich_updated),
    ("rich.progress", "Progress", "update", _rich_updated),
)
