"""Calls a function as the job enters the body of a loop.

From Python 3.12 that is an event of `sys.monitoring` on those lines alone. Before, it takes a trace function, which
slows all Python code. So one is set only while a call is awaited, and never in place of a debugger's.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ....probe import hooks, progress
from ..tracking import frames
from ..tracking.bytecode import flow_of

_monitoring: Any = getattr(sys, "monitoring", None)

_functions: frozenset[str] = frozenset()
_names: frozenset[str] = frozenset()  # of those functions, without their files
_callback: Callable[[frames.Loop], None] | None = None
_tool: int | None = None
_monitored: set[int] = set()
_copies: list[dict[str, Any]] = []  # of traced frames' variables, which Python makes before 3.11


def watch(functions: frozenset[str], stack: list[FrameType], callback: Callable[[frames.Loop], None]) -> bool:
    """Call `callback` at the head of each loop in these functions, until `stop`. Return whether that can be done.

    `stack` has the frames that are running already.
    """
    global _functions, _names, _callback
    if functions != _functions:
        _functions, _names = functions, frozenset(each.partition(":")[2] for each in functions)
        if _monitoring and _claim_tool():
            _monitoring.set_events(_tool, _monitoring.events.PY_START)
    if (_tool is None) if _monitoring else sys.gettrace() not in (None, _called):
        return False
    _callback = callback
    for frame in stack:
        if _monitoring:
            _started(frame.f_code)
        elif _is_wanted(frame.f_code):
            frame.f_trace = _traced
    if not _monitoring:
        sys.settrace(_called)
    return True


def stop() -> None:
    global _callback
    _callback = None
    if sys.gettrace() is _called and not _copies:
        sys.settrace(None)


def _is_wanted(code: CodeType) -> bool:
    return code.co_name in _names and frames.function_of(code) in _functions


def _reached(frame: FrameType) -> bool:
    """Call the callback if this frame is at the head of a loop, and return whether it is."""
    site = frames.site_of(frame)
    loops = [loop for loop, _ in site.loops if loop.head == site.index] if site else []
    for loop in loops:
        if _callback:
            _callback(loop)
    return bool(loops)


def _called(frame: FrameType, _event: str, _argument: object) -> Any:
    if frame.f_code.co_name in _names and _callback and _is_wanted(frame.f_code):
        return _traced
    if not _callback:  # The traced frame has moved on, so its copy would only keep a step's tensors alive.
        while _copies:
            _copies.pop().clear()
        sys.settrace(None)
    return None


def _traced(frame: FrameType, event: str, _argument: object) -> Any:
    if event == "line" and _callback:
        hooks.quietly(_reached, frame)
    if _callback:
        return _traced
    frame.f_trace = None
    if sys.version_info < (3, 11) and frame.f_code.co_name != "<module>":
        held = frame.f_locals
        if sys.getrefcount(held) <= 3:
            _copies.append(held)
            sys.settrace(_called)
    return None


def _claim_tool() -> bool:
    global _tool
    if _tool is None and (free := [each for each in (4, 3) if not _monitoring.get_tool(each)]):
        _monitoring.use_tool_id(_tool := free[0], "hangdog")
        _monitoring.register_callback(_tool, _monitoring.events.PY_START, _started)
        _monitoring.register_callback(_tool, _monitoring.events.LINE, _line)
    return _tool is not None


def _started(code: CodeType, _offset: int = 0) -> Any:
    if id(code) not in _monitored and _is_wanted(code):
        _monitored.add(id(code))
        flow_of(code)  # Its cache keeps the code alive, and so its id taken.
        _monitoring.set_local_events(_tool, code, _monitoring.events.LINE)
    return _monitoring.DISABLE


def _line(_code: CodeType, _number: int) -> Any:
    return _monitoring.DISABLE if hooks.quietly(_reached, sys._getframe(1)) is False else None


def _at_exit() -> None:
    """Remove the trace function, which could not run once the interpreter has begun to clear this module."""
    _copies.clear()
    stop()


atexit.register(_at_exit)
for _hook in (_called, _traced, _started, _line):
    progress.never_compile(_hook.__code__)
