"""Finds the job's Pythons that the probe has not reached, and says why, with what to change."""

import os
import time
from collections.abc import Iterable
from itertools import takewhile

import psutil

from ..._boot.sitecustomize import FOLDER_VARIABLE
from ...libraries import cpython
from ...model.evidence import Snapshot
from ..kernel import procfs
from .injection import BOOT_VARIABLE, boot_folder
from .probes import Probes

STARTED_S = 3.0  # a younger one may yet report, or be a command that is over before it matters


def blind_spots(probes: Probes, pids: Iterable[int]) -> dict[int, tuple[str, str]]:
    """Map each Python process in `pids` that did not load hangdog's probe to a short reason and a user warning."""
    found = {}
    for pid in (each for each in pids if each not in probes.pages):
        if why := _why_not_probed(pid, str(probes.folder)):
            reason, advice = why
            who = f"pid {pid} ({procfs.name_of(pid)})"
            told = f"hangdog is not inside {who}, as {reason}: its progress, lines and locks are not seen. {advice}"
            found[pid] = reason, told
    return found


def add_to(snapshot: Snapshot, probes: Probes) -> None:
    living = {process.pid: process for process in snapshot.processes if not process.exit}
    for pid, (_, told) in blind_spots(probes, living).items():
        living[pid].blind_spot = told


def _why_not_probed(pid: int, folder: str) -> tuple[str, str] | None:
    """Return why a Python process did not load hangdog's probe, and the fix. None if it is not Python or opted out."""
    try:
        process = psutil.Process(pid)
        python = cpython.PROGRAM_NAME.fullmatch(os.path.basename(process.exe()))
        if not python or time.time() - process.create_time() < STARTED_S:
            return None
        options = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), process.cmdline()[1:])
    except psutil.Error:
        return None
    variables = procfs.environment(pid)
    if variables.get("HANGDOG_DISABLE") or variables.get(FOLDER_VARIABLE, folder) != folder:  # or another run's
        return None
    if python[1] and (int(python[1]), int(python[2])) < (3, 9):
        return "its Python is older than 3.9", "Use a newer one."
    if flag := next(filter(None, map(cpython.SKIPS_SITECUSTOMIZE.match, options)), None):
        return f"it was started with -{flag[1]}", "Drop that flag."
    if FOLDER_VARIABLE not in variables:
        return "it was started with a new environment", f"Pass PYTHONPATH and {FOLDER_VARIABLE} on to it."
    if not (boot := boot_folder()):
        reason = "other users can write above both hangdog's files and the home folder, so PYTHONPATH was left alone"
        return reason, "Install hangdog in that Python, or in a folder of your own."
    if boot in variables.get("PYTHONPATH", "").split(os.pathsep):
        return None
    line = f'export PYTHONPATH="${BOOT_VARIABLE}:$PYTHONPATH"'
    return "its launch script has overwritten PYTHONPATH", f"Add this line after the one that does: `{line}`."
