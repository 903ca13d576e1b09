"""Passes lines for the user to the supervisor, which prints each of them once for all ranks."""

from __future__ import annotations

from ..probe import page

KEPT = 8


def say(text: str, is_routine: bool = False) -> None:
    """Have the supervisor print this line. A routine one is the same on every node, so only the first prints it."""
    page.append("said", (text, is_routine), KEPT)
