"""Parses what torchrun says of how its workers ended."""

import re
import signal

from ....model.events import Cancelled
from ....model.processes import Exit
from ..job import MOST_NAMELESS, Launcher, LoggedJob, Parser, ProcessDraft, keep, put, signal_code
from ..lines import LogLine, Stream

_CLOSING = re.compile(r"(?:Sending process|shutdown process|Terminating process) (\d{1,9}) (?:closing signal|via)(.*)")
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,7}) \(pid: (\d{1,9})\)")
_DEATH = re.compile(
    r"(?:Received (?:Signals\.)?|SignalException: Process \d+ got signal: )(\w{1,12})(?: death signal|$)"
)
_FIELD = re.compile(r"\s*(host|rank|exitcode) *: (-?[\w.-]{1,100})(?: \((?:local_rank|pid): (\d{1,9})\))?")


class Torchrun(Parser):
    TRIGGERS = (b"process ", b"exitcode", b"death signal", b"root cause (", b"failures:")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._entries: dict[Stream, dict[str, str]] = {}  # the summary's fields so far

    def feed(self, line: LogLine) -> bool:
        text = line.text
        if found := _CLOSING.search(text):
            sent = re.findall(r"SIG[A-Z]+", found[2])
            # spawn does not list the worker that failed, so the order of its pids says nothing.
            find = self.job.of_pid if "Terminating" in text else self._worker
            self._ended(line, find(line, int(found[1])), signal_code(sent[-1]) if sent else None, asked=True)
        elif found := _FAILED.search(text):
            self._ended(line, self._worker(line, int(found[3])), int(found[1]))
            put(self.job.launchers[line.stream].local_ranks, int(found[3]), int(found[2]), MOST_NAMELESS)
        elif found := _DEATH.search(text):
            name = next((number.name for number in signal.Signals if str(number.value) == found[1]), found[1])
            self.job.cancel(line, Cancelled(name))
        elif text.strip() == "Failures:" or "Root Cause (" in text:
            put(self._entries, line.stream, {"section": text.strip()}, MOST_NAMELESS)
            return True
        elif found := _FIELD.match(text):
            self._summary(line, found)
            return True
        else:
            return False
        line.claimed = True
        return False

    def _summary(self, line: LogLine, found: re.Match[str]) -> None:
        entry = put(self._entries, line.stream, self._entries.get(line.stream, {}), MOST_NAMELESS)
        entry[found[1]] = found[2]
        line.claimed = bool(found[3])
        if found[1] == "exitcode" and found[3] and re.fullmatch(r"-?\d{1,3}", found[2]):
            worker = self.job.summarised = self.job.of_pid(line, int(found[3]))
            worker.node, rank = entry.pop("host", ""), entry.pop("rank", "")
            worker.rank = int(rank) if re.fullmatch(r"\d{1,7}", rank) else worker.rank
            code = int(found[2])
            self._ended(line, worker, code, asked=code == -signal.SIGTERM and entry.get("section") == "Failures:")
            self.job.note_end(line, final=True)

    def _worker(self, line: LogLine, pid: int) -> ProcessDraft:
        launcher = put(self.job.launchers, line.stream, self.job.launchers.get(line.stream, Launcher()), MOST_NAMELESS)
        return put(launcher.pids, pid, self.job.of_pid(line, pid), MOST_NAMELESS)

    def _ended(self, line: LogLine, worker: ProcessDraft, code: int | None, asked: bool = False) -> None:
        keep(worker.exits, Exit(code, asked=asked, quotes=(line.quote(),)))
        self.job.note_time(line)
