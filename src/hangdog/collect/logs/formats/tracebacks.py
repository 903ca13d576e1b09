"""Parses Python's tracebacks. One that ends in KeyboardInterrupt is no failure: it shows where a thread was."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ....libraries import cpython, runs_helper, runs_launcher
from ....model.base import Frame, Source
from ....model.processes import Error, ErrorKind, Exit
from ....model.threads import Thread
from ...secrets import scrub_source
from ..interleaved import MOST_OPEN, ROOTS, Announced, OpenTraceback, OpenTraces
from ..job import LOOKS_KEPT, MOST_EVENTS, LoggedJob, Parser, ProcessDraft, keep, put, signal_code
from ..lines import LogLine, Stream, shorten
from .exits import is_relayed

STALE_LINES = 200  # a traceback that gets no line for this long was cut off
STALE_IF_LABELLED = 50_000  # hundreds of ranks may print theirs at once
MOST_CHANNELS = 1024
LONGEST_MESSAGE = 900  # The sizes in a GPU's out-of-memory message come after a list of its processes.

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9}), in (?P<function><[\w ]{1,40}>|[\w.]{1,100})'
    r"|^(?:File (?P<path>\S{1,400}):|(?P<cell>Cell In ?\[\d+\]), line )(?P<at>\d{1,9})(?:, in (?P<name>[\w.<>]+))?"
    r"|^│ (?P<boxed>\S{1,400}):(?P<row>\d{1,9}) in (?P<inside>[\w.<>]{1,100}) *│"  # by rich
)
_ARROW = re.compile(r"(?:-*>|│ ❱) *\d+ [│ ]*(.*?)[ │]*$")  # how IPython and rich mark a frame's line
_KNOWN = r"(?:\w{1,40}\.){0,8}(?:[A-Z]\w{0,60}(?:Error|Exception|Interrupt|Exit|Timeout)|Exception|Empty|BdbQuit)"
_EXCEPTION = re.compile(rf"\s*({_KNOWN})(?::\s*(.*)|(?:KeyboardInterrupt)*)$")
# Dotted or in CamelCase, unlike the "Epoch: 3" that another process may print in between.
_ANY_EXCEPTION = re.compile(
    r"((?:[A-Za-z_<][\w>]{0,40}\.){1,8}\w{1,60}|(?:[A-Z]{1,8}[a-z\d]{1,20}){2,8})(?:: (.*)|:?)$"
)
# Python writes a type, its colon and its message apart, so those of several processes run into each other.
_RUN_TOGETHER = re.compile(r"((?:[a-z_]\w{0,30}\.){0,6}(?:[A-Z][a-z]{1,20}|OS|IO|EOF){1,5}?Error)\1*(?:: )+(.*)")
_THROWN = re.compile(r"terminate called after throwing an instance of '([\w:]{1,100})'")
_WHAT = re.compile(r"\s*what\(\): +(.*)")
_MENTIONED = re.compile(r"\b([A-Z]\w{1,60}Error)(?:: |\()(.+)")
_RANK = re.compile(r"(?i)\brank[ =:_]{0,2}(\d{1,7})\b")
_OWN_RANK = re.compile(r"store based barrier on rank:? (\d{1,7})\b")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_THREAD = re.compile(r"Exception in thread (.{1,200}):$")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_SPAWN_EXIT = re.compile(r"process (\d{1,7}) terminated with (?:signal (\w+)|exit code (\d{1,3}))")
_RELAYED = ("ChildFailedError", "SignalException", "ProcessRaisedException", "ProcessExitedException")
_FATAL = ("Error executing job with overrides", "Submitted job triggered an exception")  # Hydra and submitit then exit
_EXITS_AFTER_PRINTING = "run_and_report"  # Hydra's, for an error in the configuration
_IGNORED = ("Exception ignored ", "--- Logging error ---", "Error in atexit")  # Python goes on after these
_CLEANING_UP = frozenset({"__del__", "_run_finalizers", "_exitfunc"})
_GROUPED = re.compile(r" {2,20}\| ")  # the margin within an exception group
_SHAPE = str.maketrans("123456789", "0" * 9)
_AT_EXIT = frozenset({"_shutdown", "_exit_function", "_python_exit"})


@dataclass(slots=True)
class _Channel:
    """Holds the traceback parser's state for the log lines that have the same file and rank prefix."""

    open: OpenTraces = field(default_factory=OpenTraces)
    number: int = 0  # of the last line that belonged to a traceback
    framed: OpenTraceback | None = None  # its last frame still lacks the source line
    ended: tuple[ProcessDraft, Error] | None = None  # the last error, which the next traceback may continue
    owner: ProcessDraft | None = None  # of the next traceback
    title: str = ""
    announced: list[Announced] = field(default_factory=list)  # of the next tracebacks
    last_announced: Announced = None
    thrown: str = ""  # the type of a C++ exception
    margin: str = ""  # that a logger puts before each line of the latest traceback, with zeros for its digits
    unfinished: Error | None = None  # its message goes on in the next line
    root: Error | None = None  # the first of the chain that the next traceback continues
    told: Error | None = None  # of the last traceback that has come to its exception


class Tracebacks(Parser):
    PRIORITY_TRIGGERS = (b"most recent call",)
    TRIGGERS = (b'file "', b"error", b"exception", b"keyboardinterrupt", b"terminate called")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._channels: dict[tuple[Stream, int | None], _Channel] = {}
        self._interrupted = False

    def feed(self, line: LogLine) -> bool:
        if line.claimed:
            return False
        key = (line.stream, line.rank)
        channel = self._channels.get(key) or put(self._channels, key, _Channel(), MOST_CHANNELS)
        goes_on = channel.open.traces and (line.stream.label or line.rank is not None) and _HEADER not in line.text
        if line.number - channel.number > (STALE_IF_LABELLED if goes_on else STALE_LINES):
            self._abandon(channel)
        whole, line.text = line.text, _without_margin(channel, line.text)
        readers = (self._header, self._structure, self._frames, self._more_of_the_message, self._rest, self._native)
        if read := any(reader(channel, line) for reader in readers):
            channel.number = line.number
        else:
            self._bare(line)
        line.text = whole
        line.mentioned |= read
        return read

    def close(self) -> None:
        for channel in self._channels.values():
            self._abandon(channel)

    def _header(self, channel: _Channel, line: LogLine) -> bool:
        text = line.text
        if _HEADER not in text:
            return False
        if line.number - channel.number > 2:
            self._finish_copies(channel, lambda trace, whole: trace.stack[:1] == whole.stack[:1])
        original = "Original Traceback" in text and channel.ended is not None
        owner = channel.ended[0] if original and channel.ended else channel.owner
        if text.lstrip().startswith("traceback :"):  # torchrun's summary repeats a worker's
            owner = self.job.summarised
        elif (margin := text[: text.index(_HEADER)]).endswith("] "):
            channel.margin = margin.translate(_SHAPE)
        channel.unfinished, logged = None, bool(channel.margin) and f"] {_HEADER}" in line.whole
        for _ in range(min(text.count(_HEADER), MOST_OPEN)):
            announced = channel.announced.pop() if channel.announced else None
            channel.open.begin(
                OpenTraceback(line, owner=owner, title=channel.title, original=original, announced=announced)
            )
            channel.open.traces[-1].logged, channel.open.traces[-1].root = logged, channel.root
            channel.owner, channel.title, channel.root, owner = None, "", None, None
        return not _FRAME.search(text)

    def _structure(self, channel: _Channel, line: LogLine) -> bool:
        """Record a line that introduces the next traceback, such as a thread's name, and return whether it is one."""
        text = line.text.lstrip()
        if text.startswith(_CHAINED):
            if channel.ended:
                channel.owner, cause = channel.ended
                cause.kind, channel.title, channel.root = "handling", cause.thread, cause.root or cause
            keep(channel.announced, channel.last_announced, MOST_OPEN)
        elif thread := _THREAD.search(text):
            channel.title = shorten(thread[1])
        elif spawned := _SPAWNED.search(text):
            channel.owner = self.job.of_rank(int(spawned[1]))
        elif any(words in text for words in _FATAL):
            keep(channel.announced, "fatal", MOST_OPEN)
        elif text.startswith(_IGNORED):
            keep(channel.announced, "ignored", MOST_OPEN)
        else:
            return False
        return True

    def _frames(self, channel: _Channel, line: LogLine) -> bool:
        for found in _FRAME.finditer(line.text):
            file = shorten(found["file"] or found["path"] or found["cell"] or found["boxed"])
            function = found["function"] or (found["name"] or found["inside"] or "<module>").rpartition(".")[2]
            number = int(found["line"] or found["at"] or found["row"])
            channel.framed, channel.unfinished = channel.open.add(Frame(file, number, function), line), None
            line.claimed = True
        return line.claimed

    def _more_of_the_message(self, channel: _Channel, line: LogLine) -> bool:
        """Add the line to an exception whose message ended in a colon, and return whether it belongs there."""
        error = channel.unfinished
        if not error or not line.text.strip():
            return False
        channel.unfinished, inner = None, _EXCEPTION.match(line.text)
        if line.number - channel.number > 2 or (inner and channel.open.traces) or not (inner or error.message):
            return False
        if inner:
            error.type, error.message = inner[1].rpartition(".")[2], shorten(inner[2] or "")
        else:
            error.message = shorten(f"{error.message} {line.text.strip()}")
        error.quotes += (line.quote(),)
        return True

    def _rest(self, channel: _Channel, line: LogLine) -> bool:
        """Record a log line as a frame's source or a traceback's final exception, and return whether it is either."""
        if not channel.open.traces:
            return False
        if not (ending := _ending(channel, line)):
            return self._source(channel, line)
        channel.framed = None
        for _ in range(min(_times(ending), len(channel.open.traces))):
            self._finish(channel, channel.open.end(ending[1]), ending[1], ending[2] or "", line)
        return True

    def _source(self, channel: _Channel, line: LogLine) -> bool:
        trace, arrow = channel.framed, _ARROW.match(line.text)
        if not arrow and not line.indent:
            return line.text.startswith(("│", "╰", "ray.exceptions.RayTaskError"))  # the traceback goes on after these
        line.claimed = True
        code = arrow[1] if arrow else line.text
        if (arrow or not code.lstrip()[:1].isdigit()) and code.strip(" ^~"):
            code = shorten(scrub_source(code))
            if trace:
                trace.code, channel.framed = code, None
            if frame := channel.open.frame_with(code, self.job.sources):
                put(self.job.sources, frame.key, Source(code), MOST_EVENTS)
        return True

    def _native(self, channel: _Channel, line: LogLine) -> bool:
        """Record a fatal C++ exception, unless it is NCCL's or Gloo's, and return whether the line is part of one."""
        if thrown := _THROWN.search(line.text):
            channel.thrown = thrown[1]
            return True
        if not channel.thrown or not (what := _WHAT.match(line.text)):
            return False
        owner = self.job.of_line(line)
        if not re.search(r"Rank \d+\]|NCCL|gloo/", what[1]) and not any(e.kind == "uncaught" for e in owner.errors):
            keep(owner.errors, Error("uncaught", channel.thrown, shorten(what[1]), quotes=(line.quote(),)))
        return True

    def _bare(self, line: LogLine) -> None:
        """Record an exception that a rank printed without its traceback."""
        found = _MENTIONED.search(line.text) if "Error" in line.text else None
        if not found or "what():" in line.text or "ProcessGroupNCCL" in line.text or self._spawn_exit(line):
            return
        named = _RANK.search(line.text, 0, found.start()) or _OWN_RANK.search(line.text)
        if (named or line.rank is not None or _EXCEPTION.match(line.text)) and not _is_relayed(found[1], found[2]):
            owner = self.job.of_rank(int(named[1])) if named and line.rank is None else self.job.of_line(line)
            keep(owner.errors, Error("logged", found[1], shorten(found[2]), quotes=(line.quote(),)))

    def _spawn_exit(self, line: LogLine) -> bool:
        if found := _SPAWN_EXIT.search(line.text):
            code = int(found[3]) if found[3] else signal_code(found[2])
            keep(self.job.of_rank(int(found[1])).exits, Exit(code, quotes=(line.quote(),)))
        return bool(found)

    def _abandon(self, channel: _Channel) -> None:
        """Close the cut-off tracebacks, recording one that has a header as an error unless a whole one was seen."""
        self._finish_copies(channel, lambda trace, whole: not self._interrupted)
        while channel.open.traces:
            trace = channel.open.traces.pop(0)
            if trace.frames and self._interrupted:
                self._finish(channel, trace, "KeyboardInterrupt", "", None)
            elif trace.frames and trace.headed and not channel.told:
                self._finish(channel, trace, "", "", None)
        channel.framed = channel.ended = channel.owner = channel.unfinished = channel.root = None
        channel.announced.clear()

    def _finish_copies(self, channel: _Channel, is_over: Callable[[OpenTraceback, Error], bool]) -> None:
        """End the tracebacks that lost their last lines among the others, like the whole one that has their frames."""
        for trace in list(channel.open.traces):
            if (whole := channel.told) and _is_part_of(trace, whole) and is_over(trace, whole):
                channel.open.traces.remove(trace)
                keep(self._owner(trace).errors, replace(whole))

    def _finish(
        self, channel: _Channel, trace: OpenTraceback, exception: str, message: str, end: LogLine | None
    ) -> None:
        channel.ended, channel.last_announced = None, trace.announced
        name, quotes = exception.rpartition(".")[2], trace.quotes(end)
        if name == "KeyboardInterrupt":
            self._interrupted = True
            if trace.frames and not runs_launcher(trace.stack):
                main = Thread(0, "MainThread", stack=trace.stack, signalled=True, quotes=quotes)
                looks = self._owner(trace).looks
                if not (looks and looks[-1][0].signalled and _root(trace) in _AT_EXIT):  # a second Ctrl-C says less
                    keep(looks, (main,), LOOKS_KEPT)
            return
        if end:
            self._spawn_exit(end)
        if name.endswith("ExceptionGroup"):  # its first member follows, and stands for it
            keep(channel.announced, "fatal" if _kind(trace) == "uncaught" else None, MOST_OPEN)
            return
        if _is_relayed(name, message) or trace.announced == "ignored" or _root(trace) in _CLEANING_UP:
            return
        if own := _OWN_RANK.search(message):
            trace.owner = self.job.of_rank(int(own[1]))
        error = Error(_kind(trace), name or "Exception", shorten(message, LONGEST_MESSAGE), trace.stack, quotes=quotes)
        error.thread, error.root = trace.title, trace.root
        channel.ended = (self._owner(trace), error)
        keep(channel.ended[0].errors, error)
        if end:
            channel.told, channel.unfinished = error, error if error.message[-1:] in ("", ":") else None
            if error.kind == "uncaught":
                self.job.note_end(end)

    def _owner(self, trace: OpenTraceback) -> ProcessDraft:
        if trace.owner:
            return trace.owner
        writer = self.job.of_line(trace.start)
        if runs_launcher(trace.stack):
            owner = self.job.of_key((trace.start.stream, "launcher"))
            owner.name = "torchrun"
        elif runs_helper(trace.stack):
            owner = self.job.of_key(trace)
            owner.parent, owner.child = writer, True
        elif writer.rank is not None or _kind(trace) != "uncaught" or _root(trace) in _AT_EXIT:
            owner = writer
        else:
            # A main thread unwinds only once, so a second such traceback is another process's.
            owner = self.job.of_key(trace) if writer.unwound else writer
            owner.unwound = True
        return owner


def _without_margin(channel: _Channel, text: str) -> str:
    width = len(channel.margin)
    if width and f"{text} "[:width].translate(_SHAPE) == channel.margin:
        return text[width:]
    return text[grouped.end() :] if (grouped := _GROUPED.match(text)) else text


def _ending(channel: _Channel, line: LogLine) -> re.Match[str] | None:
    """Match the type and message of the exception on this line, if the line ends an open traceback."""
    traces, text = channel.open.traces, line.text
    if len(traces) > 1 and (together := _RUN_TOGETHER.search(text)) and "raise " not in text[: together.start()]:
        return together
    if ending := _EXCEPTION.match(text):
        return ending
    adjacent = line.number - channel.number <= 1 and line.indent <= traces[-1].start.indent
    return _ANY_EXCEPTION.match(text) if adjacent and any(trace.frames for trace in traces) else None


def _is_part_of(trace: OpenTraceback, whole: Error) -> bool:
    is_fatal = trace.headed and _kind(trace) == whole.kind == "uncaught"
    return is_fatal and trace.start.rank is None and set(trace.stack) <= set(whole.stack)


def _times(ending: re.Match[str]) -> int:
    """Return how often a matched exception name repeats in its line, as when several processes print at once."""
    return ending.string.count(ending[1], 0, ending.start(2) if ending[2] else None)


def _is_relayed(name: str, message: str) -> bool:
    return name in _RELAYED or (name == "CalledProcessError" and is_relayed(message))


def _root(trace: OpenTraceback) -> str:
    return trace.frames[0][0].function if trace.frames else ""


def _kind(trace: OpenTraceback) -> ErrorKind:
    root = _root(trace)
    if trace.original:
        return "loader"
    if root == "_bootstrap_inner" or trace.title:
        return "thread"
    if root in cpython.QUEUE_FEEDER.functions:
        return "feeder"
    # A traceback starts at the frame that caught the exception; only torch's exception hook prefixes the rank.
    whole = root in (*ROOTS, _EXITS_AFTER_PRINTING) or trace.start.rank is not None or not trace.headed
    return "uncaught" if trace.announced == "fatal" or (whole and not trace.logged) else "logged"
