"""Parses the command line. Each command is a module with `configure(parser)` and `execute(args)`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..model.base import UsageError

COMMANDS = {
    "run": "run a job and say why, if it hangs",
    "attach": "diagnose a job that is already running",
    "explain": "diagnose from logs, dumps or a stored incident",
    "doctor": "check this machine before a job starts",
    "status": "show whether a watched job is alive, or the time that past runs lost to hangs",
    "causes": "describe the causes that hangdog can name",
    "demo": "run a job that really hangs, and show the verdict",
}
BAD_USAGE = 2
RUN_FAILED = 125  # `run` passes on the job's status, so its own failures need one that jobs do not use


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="hangdog", description="Says why your PyTorch training froze.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # importing only this one keeps a supervisor small
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(execute=module.execute)
    args = parser.parse_args(argv)
    if args.version:
        args.execute = _print_version
    elif "execute" not in args:
        parser.error("name a command: " + ", ".join(COMMANDS))
    return args


def _print_version(_: argparse.Namespace) -> int:
    from importlib.metadata import version

    print("hangdog", version("hangdog"))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's text need not fit the locale
    try:
        if not sys.platform.startswith("linux"):
            raise UsageError(f"only Linux is supported, because jobs are watched through /proc; this is {sys.platform}")
        args = _parse(argv)
        status: int = args.execute(args)
        if sys.stdout:
            sys.stdout.flush()
    except UsageError as error:
        print(f"hangdog: {error}", file=sys.stderr)
        return RUN_FAILED if "run" in argv[:1] else BAD_USAGE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
        return 141
    return status
