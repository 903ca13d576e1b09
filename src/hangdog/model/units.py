"""Parses and formats durations and sizes, as users write and read them."""

import re

from .base import UsageError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def parse_duration(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"{text!r} is not a duration: write a number above zero with s, m or h, such as 90s")
    return float(match[1]) * _SECONDS[match[2]]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
