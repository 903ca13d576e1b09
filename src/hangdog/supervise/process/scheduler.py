"""The little that is said to Slurm and to Kubernetes."""

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...deadline import within
from ...report.text import printable

REQUEUE_S, MARK_S = 30.0, 10.0
TERMINATION_LOG = Path("/dev/termination-log")
LONGEST_MESSAGE = 1024  # the kubelet keeps the last 4 KiB, and the job may have written there too


class Requeues:
    """Asks Slurm to requeue the job, and counts how often hangdog has done so.

    Slurm's count includes pre-emptions and failed nodes. So each run of the job leaves a mark, which a requeue of
    ours takes away: an earlier run that still has one does not count. If the marks are lost, every run counts.
    """

    def __init__(self, run_folder: Path, wanted: bool, asked_to_stop: Callable[[], object]) -> None:
        variable = os.environ.get
        count = variable("SLURM_RESTART_COUNT", "")
        self.used = self._number = number = int(count) if count.isdecimal() else 0
        # One task of an array has the array's own id, and that id alone would requeue all of them.
        task = variable("SLURM_ARRAY_JOB_ID"), variable("SLURM_ARRAY_TASK_ID")
        self._job = "_".join(map(str, task)) if all(task) else variable("SLURM_JOB_ID", "")
        self._mark = run_folder / "requeues" / f"{quote(self._job, safe='')}.{number}"
        self._asked_to_stop = asked_to_stop
        if wanted:
            with contextlib.suppress(OSError):
                self.used -= within(MARK_S, self._leave_mark, number)

    def _leave_mark(self, number: int) -> int:
        """Create this Slurm run's marker file, and return how many earlier runs hangdog did not requeue itself."""
        self._mark.parent.mkdir(0o700, exist_ok=True)
        self._mark.touch(0o600)
        return sum(self._mark.with_suffix(f".{each}").exists() for each in range(number))

    def note_progress(self) -> None:
        """Count none of the requeues so far, since the job has got further."""
        self.used = 0
        with contextlib.suppress(OSError):
            for each in range(self._number):
                within(MARK_S, self._mark.with_suffix(f".{each}").touch, 0o600)

    def request(self, excluded: Collection[str] = ()) -> str | None:
        """Ask Slurm to requeue the job, without these hosts, and return a line for the user if that fails.

        Only the main thread may, or it would reap scontrol. Slurm changes the nodes only of a job that is pending.
        """
        try:
            if self._asked_to_stop():
                raise OSError("it has been asked to stop")
            with contextlib.suppress(OSError):
                within(MARK_S, self._mark.unlink)
            _scontrol("requeue", self._job)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"could not requeue the job: {error}"
        try:
            if excluded:
                before = re.findall(r"\bExcNodeList=([^\s(]+)", _scontrol("show", "job", self._job))[-1:]
                _scontrol("update", f"JobId={self._job}", f"ExcNodeList={','.join([*before, *sorted(excluded)])}")
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"the job is requeued, but may get {','.join(sorted(excluded))} again: {error}"
        return None


def _scontrol(*words: str) -> str:
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": REQUEUE_S}
    done = subprocess.run(["scontrol", *words], errors="replace", **options)
    if done.returncode:
        raise OSError(done.stderr.strip() or "scontrol failed")
    return str(done.stdout)


def leave_termination_message(text: str) -> None:
    """Append `text` to the pod's termination log, which exists only under Kubernetes."""
    with contextlib.suppress(OSError), open(os.open(TERMINATION_LOG, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(f"hangdog: {printable(text)}".encode()[:LONGEST_MESSAGE].decode(errors="ignore").encode() + b"\n")
