"""Keeps the jobs that share one HANGDOG_DIR apart. The first has the folder itself, and each other one inside it.

`--dir` names one job's folder. The variable may have been exported once, for all the jobs of a user or a site.
"""

import hashlib
import os
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from ..fs import create

OWNER = "job"
CLAIMS = ".jobs"


def folder_within(shared: Path, name: str, command: Sequence[str], resumes: bool) -> Path:
    """Return this job's folder in a `shared` one. With `resumes`, reruns of the same command get the same folder."""
    shared.mkdir(0o700, parents=True, exist_ok=True)
    try:
        # The nodes of one job may have been given different commands, so the first to come speaks for all.
        script = _agreed(shared / CLAIMS / name, _fingerprint(command)) if resumes else _fingerprint(command)
        owner = [] if shared.name == "hangdog-runs" else _agreed(shared / OWNER, f"{name} {script}").split()
    except OSError:  # it is another user's, or it has no hard links
        owner, script = [], _fingerprint(command)
    if owner[:1] == [name] or (resumes and owner[1:] == [script]):
        return shared
    return shared / (script if resumes else name)


def _agreed(file: Path, text: str) -> str:
    """Write `text` to the file unless another process was first, and return what the file holds."""
    if not file.exists():
        file.parent.mkdir(0o700, exist_ok=True)
        create(file, f"{text}\n".encode())
    return file.read_text(errors="replace").strip()


def _fingerprint(command: Sequence[str]) -> str:
    """Return a hash that is the same for every submission of a command, ignoring launcher options such as hosts."""
    words = list(dropwhile(lambda word: not word.endswith(".py") and word != "-m", command)) or command
    task = (os.environ.get(name, "") for name in ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "LSB_JOBINDEX"))
    return "script-" + hashlib.sha256(os.fsencode("\0".join([os.getcwd(), *task, *words]))).hexdigest()[:12]
