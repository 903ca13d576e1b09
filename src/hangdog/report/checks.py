"""Prints the result of `hangdog doctor` in a terminal."""

from collections import Counter
from typing import TextIO

from rich.console import Console
from rich.text import Text

from ..model.checks import Checkup
from .text import printable

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "unknown": "cyan"}
_TOTALS = {"fail": "failed", "warn": "warned", "unknown": "could not be made", "pass": "passed"}
_STATUS_WIDTH = 9


def print_checkup(checkup: Checkup, file: TextIO) -> None:
    console = Console(file=file, soft_wrap=True)  # a fix stays on one line, so that it can be pasted
    width = max(len(check.name) for check in checkup.checks) + 2
    indent = " " * (_STATUS_WIDTH + width)
    for check in checkup.checks:
        status = (check.status.ljust(_STATUS_WIDTH), _STYLES[check.status])
        console.print(Text.assemble(status, (check.name.ljust(width), "bold"), printable(check.summary)))
        if check.status != "pass":
            for line in check.evidence:
                console.print(Text(indent + printable(line), "dim"))
        if check.fix:
            console.print(Text.assemble(indent, ("fix: ", "bold"), printable(check.fix)))
    counts = Counter[str](check.status for check in checkup.checks)
    totals = ", ".join(f"{counts[status]} {word}" for status, word in _TOTALS.items() if counts[status])
    versions = ", ".join(f"{name} {version or 'not found'}" for name, version in checkup.versions.items())
    console.print(Text.assemble(("\nversions: ", "bold"), printable(versions)))
    console.print(Text(f"hangdog: {printable(checkup.node)}: {totals}", _STYLES["pass" if checkup.ok else "fail"]))
