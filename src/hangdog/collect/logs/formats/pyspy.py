"""Parses `py-spy dump`, with or without --native, --locals and --subprocesses. It keeps no variable's value."""

import re
from pathlib import PurePosixPath

from ....libraries import runs_helper
from ....model.base import Frame
from ....model.threads import Syscall, SyscallKind, Thread
from ..job import LOOKS_KEPT, MOST_FRAMES, MOST_THREADS, LoggedJob, Parser, ProcessDraft, keep
from ..lines import LogLine, shorten
from ..stacks import frame_quotes

_PROCESS = re.compile(r"\s*(Parent )?Process (\d{1,9}): (.+)")
_THREAD = re.compile(r'\s*Thread (\d{1,20}|0x[\dA-Fa-f]{1,16})(?: \((idle|active|gil)[+\w]*\))?(?:: "(.*)")?$')
_FRAME = re.compile(r"\s*(\S.{0,600}) \(([^()]{1,400}?)(?::(\d{1,9}))?\)$")
_PYTHON_FILE = re.compile(r"\.py$|^<|^[\w-]+$")
_RUNTIME = re.compile(r"libc[.-]|libpthread|python|\[vdso|\.[chS]$")
_CALLS: dict[SyscallKind, re.Pattern[str]] = {
    "futex": re.compile(r"futex|sem_\w*wait|pthread_(?:cond|mutex)|lll_lock"),
    "read": re.compile(r"^_*(?:libc_)?(?:p?read(?:64)?|recv(?:from|msg)?)$"),
    "write": re.compile(r"^_*(?:libc_)?(?:p?write(?:64)?|send(?:to|msg)?)$"),
    "poll": re.compile(r"poll|select"),
    "wait": re.compile(r"^_*wait(?:pid|4|id)"),
    "sleep": re.compile(r"nanosleep"),
    "lock": re.compile(r"flock|lockf"),
    "connect": re.compile(r"^_*(?:libc_)?connect$"),
}


class PySpy(Parser):
    TRIGGERS = (b"process ", b"thread ")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._process: ProcessDraft | None = None
        self._threads: list[Thread] = []
        self._title: LogLine | None = None  # of the thread being read
        self._frames: list[tuple[Frame, LogLine]] = []
        self._native: list[tuple[str, str, LogLine]] = []  # the frames below the innermost one of Python
        self._variables: int | None = None  # indent of the `Locals:` that is being passed over

    def feed(self, line: LogLine) -> bool:
        if self._variables is not None and line.indent > self._variables:
            line.claimed = True
            return True
        self._variables = None
        if process := _PROCESS.match(line.text):
            self._begin_process(line, int(process[2]), process[3], parent=bool(process[1]))
        elif thread := _THREAD.match(line.text):
            self._begin_thread(line, thread)
        elif not self._title or line.stream != self._title.stream:
            return False
        elif line.text.strip() in ("Arguments:", "Locals:"):
            self._variables = line.indent
        elif not self._frame(line, self._title):
            return False
        line.claimed = True
        return True

    def close(self) -> None:
        self._end_thread()
        threads, process = self._threads, self._process
        self._threads, self._process = [], None
        if not threads or not process:
            return
        main = next((t for t in threads if t.tid == process.pid or t.name == "MainThread"), None)
        if main := main or (threads[0] if threads[0].ident or not process.pid else None):
            main.tid = 0
            process.child = runs_helper(main.stack)
        keep(process.looks, tuple(threads), LOOKS_KEPT)

    def _begin_process(self, line: LogLine, pid: int, command: str, parent: bool) -> None:
        if parent:
            if self._process:
                self._process.parent = self.job.of_pid(line, pid)
            return
        self.close()
        self._process = process = self.job.of_pid(line, pid)
        program, *arguments = command.split() or [""]
        script = next((word for word in arguments if word.endswith((".py", "torchrun"))), "")
        process.name = shorten(f"{PurePosixPath(program).name} {PurePosixPath(script).name}")
        process.quotes = [line.quote(f"Process {pid}: {process.name}")]
        rank = self.job.rank_above(line)
        process.rank = process.rank if rank is None else rank
        self.job.note_time(line)

    def _begin_thread(self, line: LogLine, found: re.Match[str]) -> None:
        self._end_thread()
        address = found[1].startswith("0x")
        tid = int(found[1], 16 if address else 10)
        name = shorten(found[3] or "")
        if any(thread.tid == tid or thread.name == name == "MainThread" for thread in self._threads):
            self.close()
        if not self._process:  # the paste leaves out the header
            main = name == "MainThread" and not address
            self._process = self.job.of_pid(line, tid) if main else self.job.of_key((line.stream, tid))
            self._process.rank = self._process.rank if (rank := self.job.rank_above(line)) is None else rank
        if len(self._threads) < MOST_THREADS:
            state = {"idle": "S", None: ""}.get(found[2], "R")
            self._threads.append(Thread(tid, name, tid if address else None, state))
            self._title = line

    def _frame(self, line: LogLine, title: LogLine) -> bool:
        found = _FRAME.match(line.text)
        if not found or (line.indent <= title.indent and not found[3]):
            return False
        if found[3] and _PYTHON_FILE.search(found[2]):
            if len(self._frames) < MOST_FRAMES:
                function = shorten(found[1].rpartition(".")[2])  # newer versions put the class in front
                self._frames.append((Frame(shorten(found[2]), int(found[3]), function), line))
        elif not self._frames and len(self._native) < MOST_FRAMES:
            self._native.append((found[1], found[2], line))
        return True

    def _end_thread(self) -> None:
        if self._title:
            thread = self._threads[-1]
            thread.stack = tuple(frame for frame, _ in self._frames)
            thread.quotes = frame_quotes(self._frames, self._title)
            if self._native:
                self._read_native(thread)
        self._title, self._frames, self._native = None, [], []

    def _read_native(self, thread: Thread) -> None:
        symbols = [symbol for symbol, _, _ in self._native[:3]]
        kind = next((kind for symbol in symbols for kind, call in _CALLS.items() if call.search(symbol)), None)
        caller = next((entry for entry in self._native if not _RUNTIME.search(entry[1])), None)
        if kind or caller:
            library = shorten(PurePosixPath(caller[1]).name) if caller else None
            in_openmp = thread.state == "S" and re.match(r"lib(gomp|i?omp)", library or "")  # its symbols are stripped
            thread.syscall = Syscall(kind or ("futex" if in_openmp else "other"), library=library)
            thread.quotes += ((caller or self._native[0])[2].quote(),)
