"""Tells of a part of the job that hangdog cannot see. The code that fails to read it finds the reason."""

from ..model.notices import Notice


def notice(reason: str, text: str) -> Notice:
    """Return a notice from a text whose last sentence says what to do."""
    summary, stop, fix = text.rpartition(". ")
    return Notice("blind-spot", f"{summary}." if stop else text, fix if stop else "", key=reason)
