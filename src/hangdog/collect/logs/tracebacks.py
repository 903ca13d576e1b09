"""Python's tracebacks. One that ends in KeyboardInterrupt is no failure: it shows where a thread stood."""

import re
from dataclasses import dataclass, field

from ...libraries import cpython, runs_helper, runs_launcher
from ...model.base import Frame, Source
from ...model.processes import Error, ErrorKind, Exit
from ...model.threads import Thread
from ..secrets import scrub_source
from .interleaved import MOST_OPEN, ROOTS, OpenTraces, Trace
from .job import LOOKS_KEPT, MOST_EVENTS, Draft, Job, Parser, keep, put, signal_code
from .lines import Line, Stream, shorten

STALE_LINES = 200  # a traceback that gets no line for this long was cut off
MOST_CHANNELS = 1024

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9}), in (?P<function><[\w ]{1,40}>|[\w.]{1,100})'
    r"|^(?:File (?P<path>\S{1,400}):|(?P<cell>Cell In ?\[\d+\]), line )(?P<at>\d{1,9})(?:, in (?P<name>[\w.<>]+))?"
)
_ARROW = re.compile(r"-*> *\d+ (.*)")  # how IPython marks a frame's line
_KNOWN = r"(?:\w{1,40}\.){0,8}(?:[A-Z]\w{0,60}(?:Error|Exception|Interrupt|Exit|Timeout)|Exception|Empty|BdbQuit)"
_EXCEPTION = re.compile(rf"\s*({_KNOWN})(?::\s*(.*)|(?:KeyboardInterrupt)*)$")
# Dotted or in CamelCase, unlike the "Epoch: 3" that another process may print in between.
_ANY_EXCEPTION = re.compile(
    r"((?:[A-Za-z_<][\w>]{0,40}\.){1,8}\w{1,60}|(?:[A-Z]{1,8}[a-z\d]{1,20}){2,8})(?:: (.*)|:?)$"
)
_MENTIONED = re.compile(r"\b([A-Z]\w{1,60}Error)(?:: |\()(.+)")
_RANK = re.compile(r"(?i)\brank[ =:_]{0,2}(\d{1,7})\b")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_THREAD = re.compile(r"Exception in thread (.{1,200}):$")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_SPAWN_EXIT = re.compile(r"process (\d{1,7}) terminated with (?:signal (\w+)|exit code (\d{1,3}))")
_RELAYED = ("ChildFailedError", "SignalException", "ProcessRaisedException", "ProcessExitedException")
_AT_EXIT = frozenset({"_shutdown", "_exit_function", "_python_exit"})


@dataclass(slots=True)
class _Channel:
    """The lines that share all their prefixes."""

    open: OpenTraces = field(default_factory=OpenTraces)
    number: int = 0  # of the last line that belonged to a traceback
    framed: Trace | None = None  # its last frame still lacks the source line
    ended: tuple[Draft, Error] | None = None  # the last error, which the next traceback may continue
    owner: Draft | None = None  # of the next traceback
    title: str = ""


class Tracebacks(Parser):
    TELLING = (b"most recent call",)
    TRIGGERS = (b'file "', b"error", b"exception", b"keyboardinterrupt")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._channels: dict[tuple[Stream, int | None], _Channel] = {}
        self._interrupted = False

    def feed(self, line: Line) -> bool:
        if line.claimed:
            return False
        key = (line.stream, line.rank)
        channel = self._channels.get(key) or put(self._channels, key, _Channel(), MOST_CHANNELS)
        if line.number - channel.number > STALE_LINES:
            self._abandon(channel)
        if self._structure(channel, line) or self._frames(channel, line) or self._rest(channel, line):
            channel.number = line.number
            return True
        self._bare(line)
        return False

    def close(self) -> None:
        for channel in self._channels.values():
            self._abandon(channel)

    def _structure(self, channel: _Channel, line: Line) -> bool:
        text = line.text
        if _HEADER in text:
            original = "Original Traceback" in text and channel.ended is not None
            owner = channel.ended[0] if original and channel.ended else channel.owner
            if text.lstrip().startswith("traceback :"):  # torchrun's summary repeats a worker's
                owner = self.job.summarised
            for _ in range(min(text.count(_HEADER), MOST_OPEN)):
                channel.open.begin(Trace(line, owner=owner, title=channel.title, original=original))
                channel.owner, channel.title, owner = None, "", None
            return not _FRAME.search(text)
        if text.lstrip().startswith(_CHAINED):
            if channel.ended:
                channel.owner, cause = channel.ended
                cause.kind, channel.title = "handling", cause.thread
        elif thread := _THREAD.search(text):
            channel.title = shorten(thread[1])
        elif spawned := _SPAWNED.search(text):
            channel.owner = self.job.of_rank(int(spawned[1]))
        else:
            return False
        return True

    def _frames(self, channel: _Channel, line: Line) -> bool:
        for found in _FRAME.finditer(line.text):
            file = shorten(found["file"] or found["path"] or found["cell"])
            function = found["function"] or (found["name"] or "<module>").rpartition(".")[2]
            channel.framed = channel.open.add(Frame(file, int(found["line"] or found["at"]), function), line)
            line.claimed = True
        return line.claimed

    def _rest(self, channel: _Channel, line: Line) -> bool:
        """A source line, or the exception that ends a traceback."""
        if not channel.open.traces:
            return False
        adjacent = line.number - channel.number <= 1
        ending = _EXCEPTION.match(line.text)
        if not ending and adjacent and any(trace.frames for trace in channel.open.traces):
            ending = _ANY_EXCEPTION.match(line.text) if line.indent < channel.open.traces[-1].start.indent + 1 else None
        if ending:
            channel.framed = None
            for _ in range(min(line.text.count("KeyboardInterrupt"), len(channel.open.traces)) or 1):
                self._finish(channel, channel.open.end(ending[1]), ending[1], ending[2] or "", line)
            return True
        trace, arrow = channel.framed, _ARROW.match(line.text)
        if not arrow and not line.indent:
            return False
        line.claimed = True
        code = arrow[1] if arrow else line.text
        if trace and trace.last and (arrow or not code.lstrip()[:1].isdigit()) and code.strip(" ^~"):
            trace.code, channel.framed = shorten(scrub_source(code)), None
            put(self.job.sources, trace.last.key, Source(trace.code), MOST_EVENTS)
        return True

    def _bare(self, line: Line) -> None:
        """An exception that a rank printed without its traceback."""
        found = _MENTIONED.search(line.text) if "Error" in line.text else None
        if not found or "what():" in line.text or "ProcessGroupNCCL" in line.text or self._spawn_exit(line):
            return
        named = _RANK.search(line.text, 0, found.start())
        if named or line.rank is not None or _EXCEPTION.match(line.text):
            owner = self.job.of_rank(int(named[1])) if named and line.rank is None else self.job.of_line(line)
            keep(owner.errors, Error("logged", found[1], shorten(found[2]), quotes=(line.quote(),)))

    def _spawn_exit(self, line: Line) -> bool:
        if found := _SPAWN_EXIT.search(line.text):
            code = int(found[3]) if found[3] else signal_code(found[2])
            keep(self.job.of_rank(int(found[1])).exits, Exit(code, quotes=(line.quote(),)))
        return bool(found)

    def _abandon(self, channel: _Channel) -> None:
        while channel.open.traces:
            trace = channel.open.traces.pop(0)
            if trace.frames:
                self._finish(channel, trace, "KeyboardInterrupt" if self._interrupted else "", "", None)
        channel.framed = channel.ended = channel.owner = None

    def _finish(self, channel: _Channel, trace: Trace, exception: str, message: str, end: Line | None) -> None:
        channel.ended = None
        name = exception.rpartition(".")[2]
        interrupted = name == "KeyboardInterrupt"
        self._interrupted |= interrupted
        launcher = runs_launcher(trace.stack)
        if end:
            self._spawn_exit(end)
        if name in _RELAYED or (interrupted and (launcher or not trace.frames)):
            return
        owner = self._owner(trace, launcher)
        if interrupted:
            main = Thread(0, "MainThread", stack=trace.stack, signalled=True, quotes=trace.quotes(end))
            keep(owner.looks, (main,), LOOKS_KEPT)
            return
        quotes = trace.quotes(end)
        error = Error(_kind(trace), name or "Exception", shorten(message), trace.stack, quotes=quotes)
        error.thread = trace.title
        keep(owner.errors, error)
        channel.ended = (owner, error)

    def _owner(self, trace: Trace, launcher: bool) -> Draft:
        if trace.owner:
            return trace.owner
        writer = self.job.of_line(trace.start)
        if launcher:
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


def _root(trace: Trace) -> str:
    return trace.frames[0][0].function if trace.frames else ""


def _kind(trace: Trace) -> ErrorKind:
    root = _root(trace)
    if trace.original:
        return "loader"
    if root == "_bootstrap_inner" or trace.title:
        return "thread"
    if root in cpython.QUEUE_FEEDER.functions:
        return "feeder"
    # A traceback starts at the frame that caught the exception; only torch's exception hook prefixes the rank.
    return "uncaught" if root in ROOTS or trace.start.rank is not None or not trace.headed else "logged"
