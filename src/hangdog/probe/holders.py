"""Says which locks a thread holds.

Python does not record who holds a plain lock. A `with` block that names the lock shows it for certain. Where it is
taken by `acquire()`, or inside a context manager of the job's or a library's, the holder is only guessed: that may lead
to the cause, and rules nobody out as a releaser.
"""

from __future__ import annotations

from . import stacks
from .objects import LOCKS, attribute, bare_lock, is_a, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

    from .subjects import Frames, Sites

MOST_IN_A_COLLECTION = 64
_SETUP_WITH = 143  # the instruction that enters a context before Python 3.11
_Function: Any = type(lambda: None)


def holds(frames: Frames, sites: Sites, awaited: list[int]) -> Iterator[dict[str, Any]]:
    """Yield the locks that the thread with these frames holds or seems to hold. `awaited`: ids of locks it waits on."""
    released = [bare_lock(each.get("self")) for frame, each in frames[:2] if frame.f_code.co_name == "wait"]
    for depth, (frame, variables) in enumerate(frames):
        site = sites.get(stacks.place(frame)[:2], {})
        contexts = [resolve(path, frame, variables) for path in _entered(frame, site) if path]
        found = [(bare_lock(each), False) for each in contexts]
        guesses = [bare_lock(each) for each in _perhaps_held(frame, variables, site)]
        found += [(each, True) for each in guesses if _is_locked(each) and (depth or id(each) not in awaited)]
        for lock, guessed in found:
            if lock is not None and not any(lock is other for other in released):
                handle = getattr(lock, "handle", None)
                yield {"id": id(lock), "frame": stacks.place(frame), "handle": handle, "guessed": guessed}


def _entered(frame: FrameType, site: dict[str, Any]) -> list[Any]:
    """Return the parsed expression, such as `self.lock`, of each `with` block that the frame is certainly inside."""
    items = site.get("entering", [])
    in_body = _is_in_body(frame, site) and hasattr(frame.f_code, "co_positions")
    return [*site.get("within", ()), *(items if in_body else items[: item_being_entered(frame, site) or 0])]


def _is_in_body(frame: FrameType, site: dict[str, Any]) -> bool:
    """Return whether the frame is in the body of a one-line `with`. Before Python 3.11, that is a guess."""
    code: Any = frame.f_code
    if "body" not in site:
        return False
    if not hasattr(code, "co_positions"):
        return bool(code.co_code[frame.f_lasti] != _SETUP_WITH)
    line, _, column, _ = list(code.co_positions())[frame.f_lasti // 2]
    return column is not None and (line, column) >= tuple(site["body"])


def item_being_entered(frame: FrameType, site: dict[str, Any]) -> int | None:
    """Return the index of the item of `with a, b:` that the frame is entering, or None if that is not known."""
    items = site.get("entering", ())
    if not items or _is_in_body(frame, site):
        return None
    if len(items) == 1:
        return 0
    if not hasattr(frame.f_code, "co_lines"):
        return None
    first, last = site["header"]
    code, now = frame.f_code.co_code, frame.f_lasti
    spans = [
        range(start, min(end, now), 2) for start, end, line in frame.f_code.co_lines() if first <= (line or 0) <= last
    ]
    return sum(code[offset] == code[now] for span in spans for offset in span) % len(items)


def _perhaps_held(frame: FrameType, variables: dict[str, Any], site: dict[str, Any]) -> Iterator[Any]:
    inline = site["entering"] if _is_in_body(frame, site) else []
    for path in filter(None, [*site.get("acquired", ()), *inline]):
        value = resolve(path, frame, variables)
        yield value
        yield from _members(value)
    for path in filter(None, [*site.get("within", ()), *site.get("managers", ()), *inline]):
        owner = resolve(path[:-1], frame, variables) if len(path) > 1 else None
        yield from _taken_by(resolve(path, frame, variables), owner)


def _members(value: Any) -> list[Any]:
    """Return the items of a small collection, for a loop that takes each lock in it."""
    if is_a(value, "_weakrefset", "WeakSet"):
        return [reference() for reference in _members(attribute(value, "data"))]
    if type(value) not in (list, tuple, set, frozenset, dict) or len(value) > MOST_IN_A_COLLECTION:
        return []
    return list(value.values() if type(value) is dict else value)


def _taken_by(manager: Any, owner: Any) -> list[Any]:
    """Return the objects that a context manager's code names, since one of them may be a lock that it holds."""
    if type(manager) is property:
        manager = manager.fget
    elif type(manager) is not _Function:
        if bare_lock(manager) is not None:
            return []
        manager, owner = attribute(manager, "__enter__"), manager
    if type(manager) is not _Function:
        return []
    function = vars(manager).get("__wrapped__", manager)  # as `contextmanager` leaves it
    if type(function) is not _Function:
        return []
    names = function.__code__.co_names
    return [*(attribute(owner, name) for name in names), *(function.__globals__.get(name) for name in names)]


def _is_locked(lock: Any) -> bool:
    """Return whether a plain lock or a semaphore is held. An RLock knows its owner, so it needs no such guess."""
    if type(lock) is LOCKS[0]:
        return bool(lock.locked())
    return is_a(lock, "_multiprocessing", "SemLock") and bool(lock._is_mine())
