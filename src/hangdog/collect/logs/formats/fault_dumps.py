"""Parses faulthandler's dumps. They name no process, so one is known by the address of its main thread."""

import re
from dataclasses import dataclass, field

from ....libraries import runs_helper
from ....model.base import Frame
from ....model.processes import Exit
from ....model.threads import Thread
from ..job import (
    LOOKS_KEPT,
    MOST_FRAMES,
    MOST_NAMELESS,
    MOST_THREADS,
    LoggedJob,
    Parser,
    ProcessDraft,
    keep,
    put,
    signal_code,
)
from ..lines import LogLine, Stream, shorten
from ..stacks import frame_quotes

_TITLE = re.compile(r"Timeout \((\d{1,5}):(\d\d):(\d\d)[.\d]*\)!|Fatal Python error: (.{1,60})")
_THREAD = re.compile(r"(?:(Current t|T)hread (0x[\da-f]{1,16})(?: \[(.{0,64})\])?|Stack) \(most recent call first\)")
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}) in (\S{1,100})')


@dataclass(slots=True)
class _Dump:
    start: LogLine
    rank: int | None
    timer_s: int = 0
    fatal: str = ""
    threads: list[tuple[re.Match[str] | None, LogLine, list[tuple[Frame, LogLine]]]] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """Return whether the dump has reached the end of the main thread's stack, which is printed last."""
        frames = self.threads[-1][2] if self.threads else None
        return frames is not None and bool(frames) and frames[-1][0].function in ("<module>", "_run_module_as_main")


class FaultDumps(Parser):
    TRIGGERS = (b"most recent call", b'file "', b"timeout (", b"error")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._open: dict[tuple[Stream, int | None], _Dump] = {}
        self._first: dict[ProcessDraft, int | None] = {}  # the first main thread seen in each stream
        self._forks = 0  # dumps of forked children since their parent's, whose address they share

    def feed(self, line: LogLine) -> None:
        dump = self._open.get((line.stream, line.rank))
        if frame := _FRAME.search(line.text):
            dump = dump or self._begin(line)
            if not dump.threads:
                dump.threads.append((None, line, []))
            if len(frames := dump.threads[-1][2]) < MOST_FRAMES:
                frames.append((Frame(shorten(frame[1]), int(frame[2]), frame[3]), line))
        elif thread := _THREAD.search(line.text):
            if not dump or dump.complete or any(seen and seen[2] == thread[2] for seen, _, _ in dump.threads):
                dump = self._begin(line)
            keep(dump.threads, (thread, line, []), MOST_THREADS)
        elif title := _TITLE.search(line.text):
            dump = self._begin(line)
            dump.fatal = title[4] or ""
            dump.timer_s = 0 if dump.fatal else int(title[1]) * 3600 + int(title[2]) * 60 + int(title[3])
            if dump.timer_s and line.stream.file in self.job.last_step and not self.job.waited_s:
                # Part of the timer's first period passed before the last step.
                self.job.waited_s[self.job.of_line(line)] = dump.timer_s = 0
        else:
            return
        line.claimed = True

    def close(self) -> None:
        for dump in self._open.values():
            self._finish(dump)

    def _begin(self, line: LogLine) -> _Dump:
        if before := self._open.get((line.stream, line.rank)):
            self._finish(before)
        self.job.note_time(line)
        rank = self.job.rank_above(line) if line.rank is None else line.rank
        return put(self._open, (line.stream, line.rank), _Dump(line, rank), MOST_NAMELESS)

    def _finish(self, dump: _Dump) -> None:
        threads, current = [], None
        for header, title, frames in dump.threads:
            ident = int(header[2], 16) if header and header[2] else None
            stack = tuple(frame for frame, _ in frames)
            name = shorten(header[3] or "") if header else ""
            threads.append(Thread(ident or -1, name, ident, stack=stack, quotes=frame_quotes(frames, title)))
            if header and header[1] != "T":
                current = threads[-1]
        if threads and [frame.function for frame in threads[-1].stack[-1:]] != ["_bootstrap"]:
            threads[-1].tid, threads[-1].name = 0, threads[-1].name or "MainThread"
        owner = self._owner(dump, threads[-1] if threads else None)
        if dump.fatal:
            stack = current.stack if current else ()
            keep(owner.exits, Exit(signal_code(dump.fatal), stack=stack, quotes=(dump.start.quote(),)))
        elif threads:
            keep(owner.looks, tuple(threads), LOOKS_KEPT)
            if dump.start.number > self.job.last_step.get(dump.start.stream.file, 0):
                put(self.job.waited_s, owner, self.job.waited_s.get(owner, 0) + dump.timer_s, MOST_NAMELESS)

    def _owner(self, dump: _Dump, main: Thread | None) -> ProcessDraft:
        writer = self.job.of_line(dump.start) if dump.rank is None else self.job.of_rank(dump.rank)
        if main and runs_helper(main.stack):
            self._forks += 1
            owner = self.job.of_key((writer, main.ident, self._forks))
            owner.parent, owner.child = writer, True
            return owner
        self._forks = 0
        if main is None or writer.rank is not None:
            return writer
        first = put(self._first, writer, self._first.get(writer, main.ident), MOST_NAMELESS)
        return writer if first == main.ident else self.job.of_key((writer, main.ident))
