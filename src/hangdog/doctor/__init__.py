"""Checks of a machine before a job starts. They run side by side under one deadline, and change nothing."""

import os
import socket
import threading
import time
from collections.abc import Callable

from ..model.checks import SCHEMA, Check, Checkup
from . import gpus, limits, network, torch_checks
from .trials import Trials

_GPU_MARGIN_S = 1  # so that a silent driver is reported as that, and not as a check that never ended


class _Task(threading.Thread):
    """A daemon, so that a name lookup or a read that blocks cannot keep the command from ending."""

    def __init__(self, name: str, make: Callable[[], list[Check]]) -> None:
        super().__init__(daemon=True)
        self._make = make
        self._checks = [Check(name, "unknown", "The check did not end in time.")]
        self.start()

    def run(self) -> None:
        try:
            self._checks = self._make()
        except OSError as error:
            self._checks[0].summary = f"The check could not be made: {error}."

    def result(self, until: float) -> list[Check]:
        self.join(max(until - time.monotonic(), 0))
        return self._checks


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
    trials = Trials.run(python, until) if python else None
    checks = [check for task in tasks for check in task.result(until)]
    has_gpus = any(check.name == "driver" for check in checks)
    checks += torch_checks.judge(trials, env, has_gpus) if trials else torch_checks.without_python()
    return Checkup(SCHEMA, node, all(check.status != "fail" for check in checks), checks)
