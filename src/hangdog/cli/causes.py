"""Implements `hangdog causes`, which describes the causes that hangdog can name."""

import argparse
import difflib
import sys

from ..model.base import UsageError
from ..model.causes import CATALOGUE
from ..report.catalogue import print_cause, print_causes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cause", nargs="?", metavar="CAUSE", help="the name in a report's first line; none lists all")


def execute(args: argparse.Namespace) -> int:
    if args.cause is None:
        print_causes(sys.stdout)
        return 0
    cause = args.cause.strip("[]").lower()  # as copied from a headline
    if cause not in CATALOGUE:
        near = [name for name in CATALOGUE if cause in name] or difflib.get_close_matches(cause, CATALOGUE, n=1)
        hint = f"did you mean {' or '.join(near)}?" if 0 < len(near) <= 3 else "`hangdog causes` lists them"
        raise UsageError(f"no cause is named {args.cause!r}: {hint}")
    print_cause(cause, sys.stdout)
    return 0
