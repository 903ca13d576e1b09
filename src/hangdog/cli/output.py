"""Prints the report of `attach` or `explain`, and chooses their exit status."""

import argparse
import sys

from ..model.report import NOT_UNDERSTOOD, Report
from ..report import json, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument("--markdown", action="store_true", help="print it as Markdown, to paste into an issue")
    form.add_argument("--stacks", action="store_true", help="print every stack after it")


def emit(report: Report, args: argparse.Namespace) -> int:
    if args.json:
        sys.stdout.buffer.write(json.encode(report))
    elif args.markdown:
        from ..report import markdown

        sys.stdout.buffer.write(markdown.render(report).encode())
    else:
        terminal.print_report(report, sys.stdout)
        if args.stacks:
            terminal.print_stacks(report, sys.stdout)
    not_understood = any(finding.rule == NOT_UNDERSTOOD for finding in report.findings)
    return 1 if report.verdict in ("hung", "stalled", "crashed") or not_understood else 0
