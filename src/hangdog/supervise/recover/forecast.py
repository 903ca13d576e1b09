"""Tells the user, after the first step, how large the state is and whether it can be written before a KILL."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...fs import scratch_file
from ...model.units import duration, size

USUAL_GRACE_S = 30.0  # the default of Slurm's KillWait and of Kubernetes' terminationGracePeriodSeconds
BEFORE_WRITING_S = 5.0  # to notice the signal and to stop all ranks at one step
TRIAL_BYTES, TRIAL_S = 256 << 20, 1.0
SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_BLOCK = 4 << 20


class StateSize(NamedTuple):
    """The bytes of a state that fall to this node's ranks."""

    changing: int
    frozen: int  # weights that are written last, if there is time
    nodes: float  # the job's ranks, divided by this node's
    is_discovered: bool  # one rank writes it all, twice, and only the optimizers' tensors have been counted


def time_to_save(environment: Mapping[str, str]) -> tuple[float, str] | None:
    """Return the seconds that the scheduler leaves between TERM and KILL, and what says so. None without one."""
    if "SLURM_JOB_ID" in environment:
        for path in filter(os.path.isfile, (environment.get("SLURM_CONF", ""), *SLURM_CONFIGS)):
            if found := re.search(r"(?im)^\s*KillWait\s*=\s*(\d+)", Path(path).read_text(errors="replace")):
                return float(found[1]), "Slurm's KillWait"
        return USUAL_GRACE_S, "Slurm's default KillWait"
    return (USUAL_GRACE_S, "Kubernetes' default grace period") if "KUBERNETES_SERVICE_HOST" in environment else None


def write_rate(folder: Path, most_bytes: int) -> float:
    """Return the bytes per second at which a trial file is written to this folder and flushed."""
    block, written, began = os.urandom(min(_BLOCK, most_bytes) or 1), 0, time.monotonic()
    with scratch_file(folder) as file:
        while not written or (written < min(most_bytes, TRIAL_BYTES) and time.monotonic() < began + TRIAL_S):
            written += file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return written / (time.monotonic() - began)


def forecast(state: StateSize, folder: Path, given_s: float | None) -> str:
    """Return the line for the user. It measures the folder's file system, so it can block."""
    limit = (given_s, "--time-to-save") if given_s else time_to_save(os.environ)
    rate = write_rate(folder, state.changing + state.frozen)
    return describe(state, rate, shutil.disk_usage(folder).free, limit)


def describe(state: StateSize, rate: float, free: int, limit: tuple[float, str] | None) -> str:
    """Return the line for a state of this size, at `rate` bytes a second, and with `free` bytes of disk."""
    total = (state.changing + state.frozen) * state.nodes
    needed = 2 * total if state.is_discovered else total
    seconds = (needed if state.is_discovered else state.changing) / rate
    amount = size(total) if total >= 1 << 20 else "under 1 MiB"
    if state.is_discovered:
        amount += ", without any frozen weights"
    took = f"about {duration(seconds)}, at the {size(rate)}/s measured here" if seconds >= 1 else "under 1 s"
    text = f"the state is {amount}, and writing it takes {took}"
    if state.frozen >= rate:
        text += f", and then {duration(state.frozen / rate)} for the frozen weights if there is time"
    if limit and seconds + BEFORE_WRITING_S <= limit[0]:
        text += f". That fits in the {duration(limit[0])} after TERM ({limit[1]})"
    elif limit:
        text = f"warning: {text}. A pre-emption or time limit leaves only {duration(limit[0])} ({limit[1]}), and may "
        text += "save nothing: have TERM sent earlier, and give that time with --time-to-save"
    return text + (f". Only {size(free)} of disk are free, which is too little" if free < needed else "")
