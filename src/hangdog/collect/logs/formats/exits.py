"""Parses what the shell, and launchers other than torchrun and srun, say of how a job's processes ended."""

import re
import signal

from ....model.events import Cancelled, TaskExit
from ....model.processes import Exit
from ..job import MOST_NAMELESS, MOST_RANKS, LoggedJob, Parser, keep, put, signal_code
from ..lines import LogLine

_SIGNAL = r"(?P<signal>\d{1,2})\b"
_CODE = r"(?P<code>-?\d{1,3})\b"
_RANK = r"(?P<rank>\d{1,7})"
_NAME = (
    r"(?P<name>Killed|Terminated|Hangup|Aborted|Segmentation fault|Bus error|Illegal instruction"
    r"|Floating point exception)"
)
_SHELL = r"(?:: line \d+: +\d+ |^\[\d+\][+-]? +(?:\d+ )?|^)"  # in a script, of a background job, or at a prompt
_STARTS_A_JOB = r"Command '.{0,200}?(?:python[\d.]*|torchrun|deepspeed|accelerate|srun|mpirun)\b"
# Each with whether the launcher has then ended the job.
_ENDS = tuple(
    (re.compile(pattern), final)
    for pattern, final in (
        (rf"exits with return code = {_CODE}", True),  # DeepSpeed
        (rf"ssh exited with exit code {_CODE}", True),  # pdsh
        (rf"noticed that process rank {_RANK} with PID \d+ on node \S+ exited on\b(?: signal {_SIGNAL})?", True),
        (r"detected that one or more processes exited with non-zero status|BAD TERMINATION OF ONE OF YOUR", True),
        (rf"APPLICATION TERMINATED WITH THE EXIT STRING: .{{0,40}}\(signal {_SIGNAL}", True),  # MPICH
        (rf"^(?:\S+: )?rank {_RANK} (?:died from signal {_SIGNAL}|exited with code {_CODE})", False),  # Cray's PALS
        (rf"\[rank: {_RANK}\] Child process with PID \d+ terminated with code {_CODE}", False),  # Lightning
        (rf"{_STARTS_A_JOB}.*(?:returned non-zero exit status {_CODE}|died with <Signals\.\w+: {_SIGNAL})", True),
        (rf"{_SHELL}{_NAME}(?: +\(core dumped\))?(?:$| {{2,}}\S| \S*python)", False),
        (rf"^Exited with exit code {_CODE}|Waiting for W&B process to finish\.\.\. \(failed ", True),  # LSF, wandb
    )
)  # fmt: skip
_KILLING = re.compile(r"Killing subprocess (\d{1,9})")
_OUTSIDE = {-signal.SIGINT: "SIGINT", -signal.SIGTERM: "SIGTERM", -signal.SIGHUP: "SIGHUP"}


def is_relayed(message: str) -> bool:
    """Return whether a `CalledProcessError` message only says that a training job run as a subprocess has failed."""
    return bool(re.match(_STARTS_A_JOB, message))


def as_signal(status: int) -> int:
    """Return an exit status as a negative signal number if it stands for one, as a shell's 137 or Python's 247 do."""
    return 128 - status if 128 < status < 160 else status - 256 if 240 < status < 251 else status


class Exits(Parser):
    PRIORITY_TRIGGERS = (b"return code = ",)
    TRIGGERS = (
        b"exit code", b"exited on", b"non-zero", b"bad termination", b"exit string", b"from signal", b"with code",
        b"died with", b"killed", b"terminated", b"aborted", b"segmentation fault", b"bus error", b"illegal instr",
        b"point exception", b"(failed ", b"killing subprocess", b"hangup",
    )  # fmt: skip

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._killed: dict[int, None] = {}

    def feed(self, line: LogLine) -> None:
        if killing := _KILLING.search(line.text):  # DeepSpeed lists all its workers, the dead one too
            put(self._killed, int(killing[1]), None, MOST_NAMELESS)
            self.job.world(len(self._killed))
            line.claimed = True
        for pattern, final in _ENDS:
            if found := pattern.search(line.text):
                self._ended(line, found.groupdict())
                self.job.note_end(line, final)
                line.claimed = True
                return

    def _ended(self, line: LogLine, told: dict[str, str | None]) -> None:
        code, quotes = _code(told), (line.quote(),)
        if (rank := told.get("rank")) and int(rank) < MOST_RANKS:
            keep(self.job.of_rank(int(rank)).exits, Exit(code, asked=code == -signal.SIGTERM, quotes=quotes))
        elif code in _OUTSIDE:
            self.job.cancel(line, Cancelled(_OUTSIDE[code]))
        elif code != 0 and not self.job.earlier(TaskExit, (line.stream.file, code)):
            self.job.add(TaskExit((), code, quotes=quotes), (line.stream.file, code))


def _code(told: dict[str, str | None]) -> int | None:
    if number := told.get("signal"):
        return -int(number)
    if status := told.get("code"):
        return as_signal(int(status))
    return signal_code(name) if (name := told.get("name")) else None
