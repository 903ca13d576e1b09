"""Finds where a new launch of the job begins, in a log file that several launches were appended to.

No line says so. But launchers and trainers greet once, so a greeting after a launcher's last word is a new launch's. So
is one after a fatal traceback, if the launch before had given it too: a rank may fail before another has greeted.
"""

import re

from .job import LoggedJob
from .lines import LogLine, Stream

GREETINGS = (
    b"setting omp_num_threads", b"dist_world_size=", b"nohup: ignoring input", b"were not passed to `accelerate",
    b"gpu available: ", b"tracking run with wandb", b"using world size: ", b"started a local ray instance",
)  # fmt: skip
_GREETING = re.compile(b"|".join(map(re.escape, GREETINGS)).decode(), re.IGNORECASE)
_OF_EACH_NODE = ("setting omp_num_threads", "dist_world_size=", "were not passed to `accelerate")


class Launches:
    """Detects where the job was started again within one log file, so that only the last launch is diagnosed."""

    def __init__(self, job: LoggedJob) -> None:
        self._job = job
        self._given: set[tuple[Stream, str]] = set()
        self._count = 1

    def begin_at(self, line: LogLine) -> bool:
        """Return whether the line is a start-up message that begins a new launch of the job."""
        if not (found := _GREETING.search(line.text)):
            return False
        greeting, file = found[0].lower(), self._job.file
        again = (line.stream, greeting) in self._given
        self._given.add((line.stream, greeting))
        if file.last_word:
            return again or not line.stream.label  # a labelled task may just be late
        return bool(file.failure) and (greeting.startswith("nohup") or (again and greeting not in _OF_EACH_NODE))

    def turn_over(self, line: LogLine) -> None:
        """Start a new launch at this line: forget the file's earlier facts, and keep a note that there were some."""
        failure, self._count = self._job.file.failure, self._count + 1
        self._job.forget_file()
        self._given.clear()
        self.begin_at(line)
        name = line.stream.file.rpartition("/")[2]
        note = f"{name} holds {self._count} launches, and this is about the last, from line {line.number}."
        before = f" The one before ended at line {failure.number}: {failure.quote().text}" if failure else ""
        self._job.file.launches = note + before
