"""Implements `hangdog explain`, which diagnoses from logs, dumps or a stored incident."""

import argparse
import sys
from pathlib import Path

from ..collect.logs import read_evidence, read_logs
from ..diagnose import diagnose
from ..model.base import UsageError
from ..model.evidence import Evidence
from ..runfolder.stored import find_evidence
from . import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="logs and dumps of one job, folders, - or an incident")
    output.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    try:
        stored = {found for name in args.files if (found := find_evidence(Path(name)))}
        if stored and len(args.files) > 1 and (len(stored) > 1 or not all(map(find_evidence, map(Path, args.files)))):
            raise UsageError("a stored incident is diagnosed by itself: name only one, without other files")
        evidence = read_evidence(stored.pop()) if stored else _read_logs(args.files)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    return output.emit(diagnose(evidence), args)


def _read_logs(names: list[str]) -> Evidence:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("reading", total=None)
        return read_logs(names, lambda done, total: bar.update(task, completed=done, total=total))
