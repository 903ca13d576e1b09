"""Turns frames into plain data, and reads their variables without leaving a trace."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

    Stack = list[tuple[str, int, str]]

DEEPEST = 120
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_PICKLED = "<dynamic-code>"  # cloudpickle's name for a function's file; the function's globals keep the real one
_OPTIMIZED = 1  # CO_OPTIMIZED: a function, whose f_locals is a copy

names: dict[str, str] = {}  # for code whose file does not exist, such as a notebook's cell


def text(value: object) -> str:
    """An exact `str` that both marshal and JSON accept."""
    return str(value).encode("utf-8", "replace").decode()


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen ", _OURS)) and not is_installed(file)


def walk(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, without our own. Of a very deep stack, both ends."""
    frames = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            frames.append(frame)
        frame = frame.f_back
    if len(frames) > DEEPEST:
        del frames[DEEPEST // 2 : -DEEPEST // 2]
    return frames


def place(frame: FrameType, line: int | None = None) -> tuple[str, int, str]:
    code = frame.f_code
    file = code.co_filename
    if file == _PICKLED:
        file = frame.f_globals.get("__file__") or file
    return names.get(file) or text(file), line or frame.f_lineno or 0, text(code.co_name)


def capture(frame: FrameType | None) -> Stack:
    return [place(each) for each in walk(frame)]


def brief(stack: Stack) -> Stack:
    """The innermost frames and the user's own: enough to point at a line, and small enough to keep."""
    own = [entry for entry in stack[3:] if not is_installed(entry[0]) and not is_standard(entry[0])]
    return stack[:3] + own[:6]


def here() -> Stack:
    return brief(capture(sys._getframe()))


def of_traceback(traceback: TracebackType | None) -> Stack:
    stack = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_OURS):
            stack.append(place(traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return brief(stack[::-1])


def variables(frame: FrameType, callee: dict[str, Any] | None = None) -> dict[str, Any]:
    """A copy of a frame's variables. `callee` holds those of the frame that it is calling.

    Before Python 3.13, reading `f_locals` leaves a second reference to each value in the frame, which would
    keep a tensor alive long after the job deleted it. Take those out again, unless the job has the
    dictionary too, or a tracer is at work, which would write the gaps back into the frame.
    """
    live = frame.f_locals
    copy = dict(live)
    traced = frame.f_trace is not None or any(value is frame for value in (callee or {}).values())
    code = frame.f_code
    if type(live) is dict and code.co_flags & _OPTIMIZED and not traced and sys.getrefcount(live) <= 3:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            live.pop(name, None)
    return copy
