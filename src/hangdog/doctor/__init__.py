"""Checks a machine before a job starts. The checks run side by side under one deadline, and change nothing."""

import os
import socket
import time
from collections.abc import Callable

from ..deadline import BackgroundCall
from ..model.checks import SCHEMA, Check, Checkup
from . import gpus, limits, network, torch_checks, versions
from .trials import TrialResults

_GPU_MARGIN_S = 1  # so that a silent driver is reported as that, and not as a check that never ended


def examine(python: str | None, until: float) -> Checkup:
    """Run all of `hangdog doctor`'s checks of this machine with the job's `python`, by the monotonic time `until`."""
    node = socket.gethostname()
    env = {name: os.fsencode(value).decode(errors="replace") for name, value in os.environ.items()}
    tasks: dict[str, Callable[[], list[Check]]] = {
        "shared-memory": lambda: [limits.shared_memory()],
        "tmpdir": lambda: [limits.tmpdir(env)],
        "hard-links": lambda: [limits.hard_links(env)],
        "descriptors": lambda: [limits.descriptors()],
        "memlock": lambda: [limits.memlock(env)],
        "cpu": lambda: [limits.cpu(env)],
        "memory": lambda: [limits.memory()],
        "interfaces": lambda: [network.interfaces(env)],
        "address": lambda: [network.address(env)],
        "gpus": lambda: gpus.check(node, env, until - _GPU_MARGIN_S),
    }
    calls = {name: BackgroundCall(task) for name, task in tasks.items()}
    trials = TrialResults.run(python, until) if python else None
    checks = []
    for name, call in calls.items():
        try:
            checks += call.result(max(until - time.monotonic(), 0))
        except Exception as error:
            text = f"The check could not be made: {error}." if call.done else "The check did not end in time."
            checks.append(Check(name, "unknown", text))
    has_gpus = any(check.name == "driver" for check in checks)
    checks += torch_checks.judge(trials, env, has_gpus) if trials else torch_checks.without_python()
    return Checkup(SCHEMA, node, all(check.status != "fail" for check in checks), checks, versions.gather(trials))
