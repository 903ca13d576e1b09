"""Parses the messages of srun and slurmstepd."""

import re

from ....model.events import Cancelled, OomKill, TaskExit
from ..job import MOST_RANKS, Parser, signal_code
from ..lines import LogLine
from .exits import as_signal

_TASKS = re.compile(
    r"srun: error: ([\w.-]{1,80}): tasks? ([\d,-]{1,400}): (?:Exited with exit code (\d{1,3})|([\w ]+))"
)
_CANCELLED = re.compile(
    r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S{1,80} )?CANCELLED AT (\S+)(?: DUE (?i:TO) (?:SIGNAL \w+|([A-Z ]{1,30})))?"
)
_NODE_FAILURE = re.compile(r"srun: error: Node failure on ([\w.-]{1,80})")
_OOM = re.compile(r"Detected \d+ oom[-_]kill event|[Ee]xceeded (?:job|step) memory limit")
MOST_TASKS = 256  # on one node


class Slurm(Parser):
    PRIORITY_TRIGGERS = (b"kill event", b"cancelled at")
    TRIGGERS = (b"srun: error", b"memory limit")

    def feed(self, line: LogLine) -> None:
        if found := _TASKS.search(line.text):
            self._tasks_ended(line, found)
        elif found := _CANCELLED.search(line.text):
            line.stamp = found[1]
            self.job.cancel(line, Cancelled((found[2] or "").strip().lower()))
        elif found := _NODE_FAILURE.search(line.text):
            self.job.cancel(line, Cancelled("node failure", node=found[1]))
        elif _OOM.search(line.text):
            self.job.add(OomKill(quotes=(line.quote(),)))
        else:
            return
        line.claimed = True

    def _tasks_ended(self, line: LogLine, found: re.Match[str]) -> None:
        spans = re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", found[2])
        runs = [range(int(first), min(int(last or first) + 1, MOST_RANKS))[:MOST_TASKS] for first, last in spans]
        tasks = tuple(task for run in runs for task in run)[:MOST_TASKS]
        code = as_signal(int(found[3])) if found[3] else signal_code(found[4])
        self.job.add(TaskExit(tasks, code, found[4] == "Out Of Memory", node=found[1], quotes=(line.quote(),)), tasks)
        self.job.note_end(line, final=True)
