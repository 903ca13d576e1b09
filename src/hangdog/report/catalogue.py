"""Prints the catalogue of causes in a terminal."""

from typing import TextIO

from rich.text import Text

from ..model.causes import CATALOGUE, Cause
from .console import columns, paragraph, show, styled

READABLE_WIDTH = 100


def _prose(label: str, text: str, stream: TextIO) -> list[Text]:
    body = styled(text)
    body.highlight_regex("`[^`]+`", "cyan")
    return paragraph(styled(label, "bold"), body, min(columns(stream) or READABLE_WIDTH, READABLE_WIDTH))


def print_causes(stream: TextIO) -> None:
    room = max(map(len, CATALOGUE)) + 2
    lines = [line for cause, entry in CATALOGUE.items() for line in _prose(cause.ljust(room), entry.brief, stream)]
    show([*lines, styled(""), styled("more: hangdog causes CAUSE")], stream)


def print_cause(cause: Cause, stream: TextIO) -> None:
    entry = CATALOGUE[cause]
    sections = {
        "What it is": [("  ", entry.what)],
        "How to fix it": [("  - ", fix) for fix in entry.fixes],
        "How it is recognised": [("  ", entry.recognised)],
        "What looks like it": [("  - ", f"`{other}`: {how}.") for other, how in entry.lookalikes.items()],
    }
    lines = _prose(f"{cause}: ", entry.brief, stream)
    for heading, paragraphs in sections.items():
        if paragraphs:
            lines += [styled(""), styled(heading, "bold")]
            lines += [line for label, text in paragraphs for line in _prose(label, text, stream)]
    show(lines, stream)
