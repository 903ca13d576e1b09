"""Gathers the versions that a bug report needs."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from ..collect.kernel import machine
from .trials import TrialResults


def gather(trials: TrialResults | None, root: Path = machine.ROOT) -> dict[str, str | None]:
    """Return the versions of hangdog, of the job's Python and its packages, and of the system. None means not found."""
    steps = [step for name, step in trials.steps.items() if name.endswith("-versions")] if trials else []
    told = dict(item.partition(" ")[::2] for step in steps for item in step.items)
    # The kernel module answers even when NVML hangs or refuses, which is when a bug report is written.
    driver = re.search(r"\b\d{3,}\.[\d.]+", machine.read_text(root / "proc/driver/nvidia/version"))
    return {
        "hangdog": metadata.version("hangdog"),
        **{name: told.pop(name, None) for name in ("python", "torch", "cuda", "nccl")},
        "driver": driver[0] if driver else None,
        "kernel": f"{os.uname().release} {os.uname().machine}",
        "libc": " ".join(platform.libc_ver()).strip() or None,
        **told,
    }
