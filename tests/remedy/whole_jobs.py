"""The whole jobs that the tests run, and benchmarks/recovery.py too."""

import json
import sys
from types import SimpleNamespace

from tests.remedy.lab import PROGRAMS
from tests.support.jobs import HANGDOG, Job, torchrun

RESTARTING = ["--rescue", "--on-hang", "restart"]


def finish(folder, command, flags, result):
    """`flags` are those of `hangdog run`, or None for a run without it."""
    folder.mkdir()
    watcher = [] if flags is None else [HANGDOG, "run", "--dir", "watch", *flags, "--"]
    with Job(folder, [*watcher, *map(str, command)]) as job:
        assert job.process.wait(1500) == 0
        assert not job.survivors()
    return SimpleNamespace(result=json.loads((folder / result).read_text()), reports=job.reports(), stdout=job.stdout)


def ddp(folder, flags, *arguments):
    run = finish(folder, [*torchrun(2, PROGRAMS / "resumable.py"), *arguments], flags, "weights.json")
    run.steps = [
        (int(step), float(time)) for step, time in map(str.split, (folder / "steps.log").read_text().splitlines())
    ]
    return run


def lightning(folder, flags, *arguments):
    return finish(folder, [sys.executable, PROGRAMS / "lit.py", *arguments], flags, "weights.json")


def chaos(folder, deaths, hangs):
    flags = ["--heal", "--stall-after", "3s"] if deaths + hangs else None
    return finish(folder, [sys.executable, PROGRAMS / "chaos.py", deaths, hangs], flags, "chaos.json")
