"""DIR/hangdog.log: the supervisors' decisions and tracebacks, each with the routine steps that led up to it.

Routine records wait in memory, so a healthy job costs no writes. All nodes append to one file, each batch in one
write; NFS does not promise that such appends stay apart, so there a batch can be lost. `logging`'s own rotating
handler would write from the thread that logs, and counts on being the only writer.
"""

import contextlib
import logging
import os
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ...collect.secrets import HIDDEN, scrub
from ...report.text import printable
from .messenger import Outbox

NAME = "hangdog.log"
MOST_BYTES = 1 << 20  # and as much again in the file before it
ROUTINE_KEPT, LONGEST_LINE, MOST_FRAMES = 40, 1000, 40
LAST_WRITE_S = 2.0


class OwnLog(logging.Handler):
    """A logging handler that appends to hangdog.log in the run folder, from a thread of its own."""

    def __init__(self, folder: Path, node: str, secret: str | None, on_error: Callable[[str], None]) -> None:
        super().__init__()
        self._path, self._node, self._secret, self._on_error = folder.absolute() / NAME, node, secret, on_error
        self._routine: deque[logging.LogRecord] = deque(maxlen=ROUTINE_KEPT)
        self._faults: set[str] = set()
        self._outbox = Outbox()
        self._logger = logging.getLogger("hangdog")
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
            fault = f"{type(error).__name__} at {os.path.basename(frame.f_code.co_filename)}:{line}"
            if fault in self._faults:
                return
            self._faults.add(fault)
            if record.levelno >= logging.ERROR:
                self._on_error(f"internal error, which does not affect the job: {fault}; see {self._path}")
        self._routine.append(record)
        if record.levelno >= logging.INFO:
            records = list(self._routine)
            self._routine.clear()
            self._outbox.put(lambda: self._append("".join(map(self._text, records))))

    def close(self) -> None:
        if self in self._logger.handlers:  # `logging` closes it again at exit
            self._logger.removeHandler(self)
            self._outbox.drain(LAST_WRITE_S)

    def _text(self, record: logging.LogRecord) -> str:
        lines = [f"{logging.Formatter().formatTime(record)} {self._node} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            told = "".join(traceback.format_exception(*record.exc_info, limit=-MOST_FRAMES))
            lines += [f"  {line}" for line in told.splitlines()[: 4 * MOST_FRAMES]]
        hidden = (line.replace(self._secret, HIDDEN) if self._secret else line for line in lines)
        return "".join(printable(scrub(line)[:LONGEST_LINE]) + "\n" for line in hidden)

    def _append(self, text: str) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", 0) as file:
            file.write(text.encode())
            written = os.fstat(file.fileno())
        with contextlib.suppress(FileNotFoundError):  # another node may have moved it first
            if written.st_size > MOST_BYTES and os.path.samestat(written, self._path.stat()):
                self._path.replace(self._path.with_name(f"{NAME}.1"))
