"""Turns frames into plain data."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType

    Stack = list[tuple[str, int, str]]

DEEPEST = 120
MOST_OWN = 24  # frames in a brief stack. Two ranks are compared by their outer frames too.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_PICKLED = "<dynamic-code>"  # cloudpickle's name for a function's file; the function's globals keep the real one

names: dict[str, str] = {}  # for code whose file does not exist, such as a notebook's cell


def text(value: object) -> str:
    """Return a value's text as an exact `str` that both marshal and JSON accept."""
    return str(value).encode("utf-8", "replace").decode()


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen ", _OURS)) and not is_installed(file)


def own_packages(files: list[str]) -> tuple[str, ...]:
    """Return the folders of the job's own installed packages, if none of a stack's files is a script.

    Those are the outermost, and one after which it is named, as `fairseq_cli` is after `fairseq`.
    """
    files = [each for each in files if each.endswith(".py") and not (is_standard(each) or "-packages/torch/" in each)]
    if not (files and all(map(is_installed, files))):
        return ()
    root, _, inside = files[-1].rpartition("-packages/")
    name = inside.partition("/")[0]
    return tuple(f"{root}-packages/{each}/" for each in (name, name.rpartition("_")[0]) if each not in ("", "torch"))


def walk(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, innermost first and without hangdog's own. A very deep stack loses its middle."""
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
    return names.get(file) or text(file), line or frame.f_lineno or _line_before(frame), text(code.co_name)


def _line_before(frame: FrameType) -> int:
    """Return the line of the last instruction that has one, for a frame at one that has none, as a loop's jump may."""
    spans = frame.f_code.co_lines() if hasattr(frame.f_code, "co_lines") else ()
    return [0, *(line for start, _, line in spans if line and start <= frame.f_lasti)][-1]


def capture(frame: FrameType | None) -> Stack:
    return [place(each) for each in walk(frame)]


def brief(stack: Stack) -> Stack:
    """Return a stack cut to its three innermost frames and those in the user's code, so that it stays small."""
    packages = own_packages([entry[0] for entry in stack])
    own = [entry for entry in stack[3:] if not is_installed(entry[0]) and not is_standard(entry[0])]
    own = [entry for entry in stack[3:] if f"{entry[0]}/".startswith(packages)] if packages else own
    return stack[:3] + own[:MOST_OWN]


def here() -> Stack:
    return brief(capture(sys._getframe()))


def of_traceback(traceback: TracebackType | None) -> Stack:
    """Return the stack at which an exception was first raised, without the handlers that raised it again."""
    places: dict[FrameType, tuple[str, int, str]] = {}
    while traceback is not None:
        frame = traceback.tb_frame
        while frame in places:
            places.popitem()
        if not frame.f_code.co_filename.startswith(_OURS):
            places[frame] = place(frame, traceback.tb_lineno)
        traceback = traceback.tb_next
    return brief(list(places.values())[::-1])
