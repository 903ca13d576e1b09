"""Sorts the frames of tracebacks that several processes printed at once back into their own stacks.

Nothing marks whose frame is whose. But a frame's source line mostly names the function of the next frame, and
processes that run the same code print the same frames in the same order.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...model.base import Frame, Quote, Source
from ...model.processes import Error
from .job import MOST_FRAMES, ProcessDraft, keep, put
from .lines import LogLine
from .stacks import frame_quotes

MOST_OPEN = 64
MOST_CALLS = 1024
ROOTS = frozenset({"<module>", "_run_module_as_main", "_bootstrap", "_bootstrap_inner", "_wrap"})
_IMPLIED = {"__enter__": "with ", "__exit__": "with ", "__next__": "for ", "__iter__": "for ", "__getitem__": "["}
_INDIRECT = re.compile(r"\(.*\*\w")  # self._target(*args): it could call anything

Announced = Literal["fatal", "ignored"] | None  # what the line above a traceback says of it


@dataclass(slots=True, eq=False)
class OpenTraceback:
    start: LogLine
    headed: bool = True  # False: the log starts in the middle of it
    frames: list[tuple[Frame, LogLine]] = field(default_factory=list)  # outermost first
    code: str = ""  # of the last frame
    owner: ProcessDraft | None = None
    title: str = ""  # the name of its thread
    original: bool = False  # a loader worker's, inside the error that the loader raised
    announced: Announced = None
    root: Error | None = None  # the first exception of the chain that it continues
    logged: bool = False  # each of its lines has a logger's margin

    @property
    def last(self) -> Frame | None:
        return self.frames[-1][0] if self.frames else None

    @property
    def stack(self) -> tuple[Frame, ...]:
        return tuple(frame for frame, _ in reversed(self.frames))

    def quotes(self, end: LogLine | None) -> tuple[Quote, ...]:
        return frame_quotes(self.frames[::-1], end)


class OpenTraces:
    """Holds the unfinished tracebacks that are interleaved in one log, the least recently extended first."""

    def __init__(self) -> None:
        self.traces: list[OpenTraceback] = []
        self._callees: dict[Frame | None, Frame] = {}
        self._sourceless: list[Frame] = []  # each next source line belongs to one of these
        self._sources_due = 0

    def begin(self, trace: OpenTraceback) -> OpenTraceback:
        keep(self.traces, trace, MOST_OPEN)
        return trace

    def add(self, frame: Frame, line: LogLine) -> OpenTraceback:
        trace = max(self.traces, key=lambda trace: self._fit(trace, frame), default=None)
        trace = trace or self.begin(OpenTraceback(line, headed=False))
        put(self._callees, trace.last, frame, MOST_CALLS)
        if len(trace.frames) >= MOST_FRAMES:
            del trace.frames[MOST_FRAMES // 2]
        trace.frames.append((frame, line))
        trace.code = ""
        self.traces.remove(trace)
        self.traces.append(trace)
        if len(self.traces) == 1 or self._sources_due <= 0:
            self._sourceless, self._sources_due = [], 0
        if not frame.file.startswith("<"):
            keep(self._sourceless, frame, MOST_CALLS)
            self._sources_due += 1
        return trace

    def frame_with(self, code: str, known: Mapping[str, Source]) -> Frame | None:
        """Return the only frame whose source this line can be, or None if there are several, or it is `known`."""
        self._sources_due -= 1
        unknown = {frame for frame in self._sourceless if frame.key not in known or len(self.traces) == 1}
        is_new = all(known[frame.key].text != code for frame in set(self._sourceless) - unknown)
        return unknown.pop() if self._sources_due >= 0 and is_new and len(unknown) == 1 else None

    def end(self, exception: str) -> OpenTraceback:
        """Remove and return the unfinished traceback that this exception most likely ends."""
        raised = f"raise {exception.rpartition('.')[2]}"
        trace = max(self.traces, key=lambda t: (bool(t.frames), raised in t.code, t.last not in self._callees))
        self.traces.remove(trace)
        return trace

    def _fit(self, trace: OpenTraceback, frame: Frame) -> int:
        if trace.last is None:
            return 5 if frame.function in ROOTS else 1
        if trace.last == frame:
            return -1
        if self._callees.get(trace.last) == frame:
            return 6
        if f"{frame.function}(" in trace.code or _IMPLIED.get(frame.function, "\n") in trace.code:
            return 4
        if trace.last in self._callees:
            return 0
        return 3 if _INDIRECT.search(trace.code) else 2 if trace.last.file == frame.file else 1
