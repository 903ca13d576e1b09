"""Parses a DataLoader's messages about workers that died."""

import re
import signal

from ....libraries.torch_data import WORKER_NAME
from ....model.processes import Exit
from ..job import KEPT, Parser, ProcessDraft, keep, signal_code
from ..lines import LogLine

_DIED = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? ([\d, ]{1,200})\) "
    r"(?:is killed by signal: ([A-Za-z ]{1,40})|exited unexpectedly(?: with exit code (\d{1,3}))?)"
)
_LAST_WORDS = re.compile(r"Unexpected (bus error|segmentation fault|floating-point exception) encountered in worker")
_SIGNALS = {"b": signal.SIGBUS, "s": signal.SIGSEGV, "f": signal.SIGFPE}


class Loaders(Parser):
    TRIGGERS = (b"dataloader worker", b"encountered in worker")

    def feed(self, line: LogLine) -> None:
        if found := _DIED.search(line.text):
            code = int(found[3]) if found[3] else signal_code(found[2]) if found[2] else None
            for pid in re.findall(r"\d{1,9}", found[1])[:KEPT]:
                self._died(line, self.job.of_pid(line, int(pid)), code)
                # One that said why as it died is this one.
                for number in _SIGNALS.values():
                    if spoke := self.job.nameless.pop((line.stream.file, "worker", -number), None):
                        self.job.of_pid(line, int(pid)).exits[:0] = spoke.exits
        elif found := _LAST_WORDS.search(line.text):
            code = -_SIGNALS[found[1][0]]
            self._died(line, self.job.of_key((line.stream.file, "worker", code)), code)

    def _died(self, line: LogLine, worker: ProcessDraft, code: int | None) -> None:
        worker.name, worker.child, worker.parent = WORKER_NAME, True, self.job.of_line(line)
        keep(worker.exits, Exit(code, quotes=(line.quote(),)))
