"""Implements `hangdog doctor`, which checks this machine before a job starts."""

import argparse
import shutil
import sys
import time

import msgspec

from ..doctor import examine
from ..model.base import UsageError
from ..report.checks import print_checkup

LIMIT_S = 20
_RESERVE_S = 4  # for our own start, and for ending what is stuck


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--python", metavar="PATH", help="the Python that the job will use (default: the one on PATH)")


def execute(args: argparse.Namespace) -> int:
    if args.python is None:
        python = shutil.which("python") or shutil.which("python3")
    elif not (python := shutil.which(args.python)):
        raise UsageError(f"--python {args.python!r} is not a program that can be run")
    checkup = examine(python, until=time.monotonic() + LIMIT_S - _RESERVE_S)
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(checkup).decode()))
    else:
        print_checkup(checkup, sys.stdout)
    return 0 if checkup.ok else 1
