"""Checks of a machine before a job starts. They run side by side under one deadline, and change nothing."""

import os
import socket
import time
from collections.abc import Callable

from ..deadline import BackgroundCall
from ..model.checks import SCHEMA, Check, Checkup
from . import gpus, limits, network, torch_checks
from .trials import TrialResults

_GPU_MARGIN_S = 1  # so that a silent driver is reported as that, and not as a check that never ended


class _Task:
    def __init__(self, name: str, make: Callable[[], list[Check]]) -> None:
        self._name, self._call = name, BackgroundCall(make)

    def result(self, until: float) -> list[Check]:
        try:
            return self._call.result(max(until - time.monotonic(), 0))
        except Exception as error:
            text = f"The check could not be made: {error}." if self._call.done else "The check did not end in time."
            return [Check(self._name, "unknown", text)]


def examine(python: str | None, until: float) -> Checkup:
    """`python` is the job's interpreter, and `until` a time on the monotonic clock."""
    node = socket.gethostname()
    env = {name: os.fsencode(value).decode(errors="replace") for name, value in os.environ.items()}
    tasks = [
        _Task("shared-memory", lambda: [limits.shared_memory()]),
        _Task("tmpdir", lambda: [limits.tmpdir(env)]),
        _Task("hard-links", lambda: [limits.hard_links(env)]),
        _Task("descriptors", lambda: [limits.descriptors()]),
        _Task("memlock", lambda: [limits.memlock(env)]),
        _Task("cpu", lambda: [limits.cpu(env)]),
        _Task("memory", lambda: [limits.memory()]),
        _Task("interfaces", lambda: [network.interfaces(env)]),
        _Task("address", lambda: [network.address(env)]),
        _Task("gpus", lambda: gpus.check(node, env, until - _GPU_MARGIN_S)),
    ]
    trials = TrialResults.run(python, until) if python else None
    checks = [check for task in tasks for check in task.result(until)]
    has_gpus = any(check.name == "driver" for check in checks)
    checks += torch_checks.judge(trials, env, has_gpus) if trials else torch_checks.without_python()
    return Checkup(SCHEMA, node, all(check.status != "fail" for check in checks), checks)
