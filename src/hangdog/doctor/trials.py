"""Runs trial_program.py in the job's Python until a deadline, and leaves no process or file behind."""

import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from ..collect.secrets import scrub
from ..probe import recorders

_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # or it would take the port of a job that is running here
}
# These point at another node, or at files that a real job writes.
_LEFT_OUT = re.compile(r"NCCL_COMM_ID|(TORCH_FR|(TORCH_)?NCCL)_.*(DEBUG|DUMP).*_FILE")
_LONGEST_LINE = 1 << 16


class TrialStep(msgspec.Struct):
    trial: str
    state: Literal["preparing", "trying", "passed", "failed", "skipped", "no-gpu"]
    text: str = ""
    items: list[str] = []
    since: float = msgspec.field(default_factory=time.monotonic)


@dataclass
class TrialResults:
    python: str
    steps: dict[str, TrialStep] = field(default_factory=dict)  # where each trial had come to
    cut_at: float | None = None  # when the deadline ended them, if it did
    last_error_line: str = ""  # the last line on standard error

    @classmethod
    def run(cls, python: str, until: float) -> "TrialResults":
        trials = cls(python)
        try:
            with tempfile.TemporaryDirectory(prefix="hangdog-", ignore_cleanup_errors=True) as scratch:
                trials._follow(Path(scratch), until)
        except OSError as error:
            trials.last_error_line = str(error)
        return trials

    def _follow(self, scratch: Path, until: float) -> None:
        env = {name: value for name, value in os.environ.items() if not _LEFT_OUT.fullmatch(name)}
        env |= _ON_LOOPBACK | {"PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": str(scratch), "CUDA_CACHE_PATH": str(scratch)}
        if not env.keys() & set(recorders.SIZE_VARIABLES):  # as the probe would on an older torch
            env |= dict.fromkeys(recorders.SIZE_VARIABLES, "2000")
        command = [self.python, str(Path(__file__).with_name("trial_program.py")), str(scratch)]
        with (scratch / "stderr").open("w+", errors="replace") as errors:
            pipe = subprocess.PIPE
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=env, start_new_session=True)
            assert child.stdin and child.stdout
            with child.stdin, child.stdout:
                try:
                    for line in self._lines(child.stdout.fileno(), until):
                        self._note(line)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)  # not yet reaped, so the group is still ours
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(1)  # inside a driver it may not die
            errors.seek(0)
            self.last_error_line = scrub(errors.read(_LONGEST_LINE).strip().rpartition("\n")[2])[:600]

    def _lines(self, descriptor: int, until: float) -> Iterator[bytes]:
        poll, rest = select.poll(), b""
        poll.register(descriptor, select.POLLIN)
        while (left := until - time.monotonic()) > 0 and poll.poll(left * 1000):
            if not (data := os.read(descriptor, _LONGEST_LINE)):
                return
            *lines, rest = (rest[-_LONGEST_LINE:] + data).split(b"\n")
            yield from lines
        self.cut_at = time.monotonic()

    def _note(self, line: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a wrapper or a start-up file may print too
            step = msgspec.json.decode(line, type=TrialStep)
            step.text = scrub(step.text)
            before = self.steps.get(step.trial)
            if not before or before.state != "failed":  # later failures follow from the first
                self.steps[step.trial] = step
