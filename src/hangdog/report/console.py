"""Writes to a stream that the job writes to as well, and that may be a terminal, a log file or a closed pipe."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from .text import printable
from .words import clip

if TYPE_CHECKING:
    from rich.text import Text

LONGEST_TEXT = 1000
NARROWEST = 40
STYLES = {
    "hung": "bold red",
    "likely hung": "bold red",
    "crashed": "bold red",
    "stalled": "bold yellow",
    "healthy": "bold green",
}


def columns(stream: TextIO) -> int | None:
    """Return the terminal's width, or None for a file or pipe, whose lines stay whole so they can be searched."""
    try:
        return max(NARROWEST, os.get_terminal_size(stream.fileno()).columns or 80)
    except (OSError, ValueError):
        return None


def styled(text: str, style: str = "", most: int = LONGEST_TEXT) -> Text:
    """Return styled text of at most `most` characters that is never read as markup or as a control sequence."""
    from rich.text import Text

    return Text.assemble((clip(printable(text[: most + 1]), most), style))


def paragraph(label: Text, body: Text, width: int | None) -> list[Text]:
    """Return the lines of `label` followed by `body`, wrapped to `width` and indented to the body's start."""
    from rich.console import Console

    if width is None:
        return [label + body]
    lines = body.wrap(Console(file=io.StringIO()), width - label.cell_len)
    return [(styled(" " * label.cell_len) if index else label) + line for index, line in enumerate(lines)]


def show(lines: Iterable[Text], stream: TextIO) -> None:
    from rich.console import Console

    colour = columns(stream) is not None and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    page = io.StringIO()
    console = Console(file=page, color_system="standard" if colour else None, force_terminal=colour, soft_wrap=True)
    for line in lines:
        line.rstrip()
        console.print(line)
    write(page.getvalue(), stream)


def write(text: str, stream: TextIO) -> None:
    """Write text on a new line, past any progress bar, and in one call, so the job's output cannot split it."""
    with contextlib.suppress(OSError, ValueError):
        try:
            descriptor = stream.fileno()
        except io.UnsupportedOperation:
            stream.write("\n" + text)
            return
        stream.flush()
        # Past the stream's own buffer: bytes left there by a closed pipe would change our exit status to 120.
        with open(descriptor, "wb", closefd=False) as raw:
            raw.write(("\n" + text).encode(stream.encoding, "backslashreplace"))
