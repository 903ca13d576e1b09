"""Implements `hangdog attach`, which diagnoses a job that is already running."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO, TextIO

import msgspec

from ..collect.attach.attached import observe
from ..collect.attach.variables import of_stuck_frames
from ..diagnose import diagnose
from ..model.base import UsageError
from ..model.units import parse_duration
from ..report import terminal
from . import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=int, metavar="PID", help="any process of the job")
    parser.add_argument("--watch", default="3s", metavar="TIME", help="how long to watch for a step (default: 3s)")
    parser.add_argument("--save", metavar="FILE", help="write the evidence to a new file, for `hangdog explain`")
    parser.add_argument("--locals", action="store_true", help="show the stuck frames' variables, on a terminal only")
    output.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    if args.pid < 1:
        raise UsageError(f"{args.pid} is not a process id")
    watch_s = math.ceil(parse_duration(args.watch))
    screen = _terminal(args) if args.locals else None
    with _new_file(args.save) if args.save else contextlib.nullcontext() as file:
        evidence = observe(args.pid, watch_s)
        if file:
            file.write(msgspec.json.encode(evidence))
    report = diagnose(evidence)
    status = output.emit(report, args)
    if screen:
        sys.stdout.flush()
        terminal.print_variables(of_stuck_frames(evidence, report), screen)
    return status


def _terminal(args: argparse.Namespace) -> TextIO:
    """Return the stream for the job's variables. They may be secret, so it is never a file, a pipe or a document's."""
    streams = (sys.stderr,) if args.json or args.markdown else (sys.stdout, sys.stderr)
    if screen := next((each for each in streams if each.isatty()), None):
        return screen
    raise UsageError("--locals prints the job's variables to a terminal only, and has none: try `ssh -t` or `exec -it`")


@contextlib.contextmanager
def _new_file(path: str) -> Iterator[BinaryIO]:
    """Yield a new file that is private to the user, and remove it again if the block raises."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise UsageError(f"cannot save the evidence to {path}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            yield file
    except BaseException:
        os.unlink(path)
        raise
