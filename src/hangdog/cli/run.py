"""Implements `hangdog run`, which starts a job and watches it."""

import argparse
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from ..model.base import UsageError
from ..model.units import parse_duration
from ..supervise.options import GRACE_S, MAX_RESTARTS, OnHang, Options
from ..supervise.process.job import ChildJob, end_like
from ..supervise.supervisor import Supervisor

QUICK_CHECKS_S = 15.0


def _on_hang(text: str) -> str:
    if text not in get_args(OnHang):
        raise UsageError(f"{text!r} is not one of report, kill and restart")
    return text


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise UsageError(f"{text!r} is not a whole number")
    return int(text)


def _switch(text: str) -> bool:
    answers = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
    if text.lower() not in answers:
        raise UsageError(f"{text!r} is neither 1 nor 0")
    return answers[text.lower()]


# option: its field in Options, how to read it, the name of its value, and help
_OPTIONS: dict[str, tuple[str, Callable[[str], Any], str | None, str]] = {
    "dir": ("dir", Path, "DIR", "where reports and saved states go (default: a folder under ./hangdog-runs)"),
    "stall-after": (
        "stall_after_s",
        parse_duration,
        "TIME",
        "report a stall after this long without progress (default: 2m, or more after long pauses)",
    ),
    "give-up-after": (
        "give_up_after_s",
        parse_duration,
        "TIME",
        "apply --on-hang to a stall that has lasted this long (default: never)",
    ),
    "on-hang": ("on_hang", _on_hang, "report|kill|restart", "what to do with a hung job (default: report)"),
    "max-restarts": (
        "max_restarts",
        _count,
        "N",
        f"give up after this many restarts in a row that get no further (default: {MAX_RESTARTS})",
    ),
    "heal": ("heal", _switch, None, "rebuild a DataLoader's workers when they die or hang"),
    "rescue": ("rescue", _switch, None, "save the model and optimizer from a job that hangs or fails"),
    "resume": ("resume", _switch, None, "save the state when training is cut short, and resume from DIR"),
    "snapshot-every": (
        "snapshot_every",
        _count,
        "STEPS",
        "copy the state this often, in case of a kill; 0 for never (default: as its cost allows)",
    ),
    "allow-inexact": ("allow_inexact", _switch, None, "go on from a state although the result will differ"),
    "time-to-save": (
        "time_to_save_s",
        parse_duration,
        "TIME",
        "warn if saving takes longer than this (default: the scheduler's usual time from TERM to KILL)",
    ),
    "drill": ("drill", _count, "STEP", "save and restart once after this step, to see that it works"),
    "notify": ("notify", str, "URL", "send each verdict to a webhook; HANGDOG_NOTIFY keeps it out of `ps`"),
    "metrics": ("metrics", Path, "FILE", "keep Prometheus metrics in this file"),
    "grace": (
        "grace_s",
        parse_duration,
        "TIME",
        f"time between TERM and KILL (default: {GRACE_S:g}s)",
    ),
    "nodes": ("nodes", _count, "N", "how many `hangdog run` commands make up the job (default: as its launcher says)"),
    "replace-within": (
        "replace_within_s",
        parse_duration,
        "TIME",
        "wait this long for a node to take a lost one's place (default: 10m, or only for spares under Slurm and MPI)",
    ),
    "requeue": ("requeue", _switch, None, "under Slurm, requeue a job that is ended and not restarted in place"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    parser.epilog = "Each option is also a variable, such as HANGDOG_ON_HANG. A TIME is a number with s, m or h."
    for option, (field, _, value, text) in _OPTIONS.items():
        kind: dict[str, Any] = {"metavar": value} if value else {"action": "store_const", "const": "1"}
        parser.add_argument(f"--{option}", dest=field, help=text, **kind)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def read_options(given: dict[str, Any]) -> Options:
    """Build the options from the flags `given`, keyed by field name, and else from HANGDOG_ variables."""
    values = {}
    for option, (field, read, _, _) in _OPTIONS.items():
        variable = "HANGDOG_" + option.upper().replace("-", "_")
        flagged = given.get(field) is not None
        try:
            if flagged or os.environ.get(variable):
                values[field] = read(given[field] if flagged else os.environ[variable])
        except UsageError as error:
            raise UsageError(f"{'--' + option if flagged else variable}: {error}") from None
    options = Options(**values, dir_is_shared=given.get("dir") is None)
    if options.nodes == 0:
        raise UsageError("--nodes: a job has at least 1")
    if options.drill == 0:
        raise UsageError("--drill: the least is 1")
    if options.requeue and options.on_hang == "report":
        raise UsageError("--requeue needs --on-hang kill or restart")
    if options.requeue and not (os.environ.get("SLURM_JOB_ID") and shutil.which("scontrol")):
        raise UsageError("--requeue works only inside a Slurm job, with scontrol on the PATH")
    if options.metrics:
        from ..report import metrics

        metrics.require()
        if not os.access(options.metrics.parent, os.W_OK) or options.metrics.is_dir():
            raise UsageError(f"--metrics: cannot write to {options.metrics}")
    return options


def execute(args: argparse.Namespace) -> int:
    options = read_options(vars(args))
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise UsageError("name the job after --, as in: hangdog run -- torchrun train.py")
    return end_like(Supervisor(options, ChildJob(command), check_node=_what_ails_this_node).run())


def _what_ails_this_node() -> str | None:
    """Return the first failure among those of `doctor`'s checks that need no Python of the job's."""
    from .. import doctor

    checks = doctor.examine(None, time.monotonic() + QUICK_CHECKS_S).checks
    # The rendezvous may be on the node that is lost, and the run folder is known to work.
    failed = (each for each in checks if each.status == "fail" and each.name not in ("address", "hard-links"))
    return next((each.summary for each in failed), None)
