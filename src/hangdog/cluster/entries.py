"""Keeps a log that all nodes read in the same order, as numbered files that are each made by an exclusive link.

Only a node that has read entry n can write entry n + 1, and only one can. So a node that was frozen, or that
lost a race, finds out before its word counts.
"""

import contextlib
from pathlib import Path

import msgspec

from ..fs import create, listing
from .messages import AnyEntry

KEPT = 64

_decode = msgspec.json.Decoder(AnyEntry).decode


def last_number(folder: Path) -> int:
    return max(map(int, listing(folder)), default=0)


def read_after(folder: Path, number: int) -> list[tuple[int, AnyEntry]]:
    found = []
    for each in sorted(later for name in listing(folder) if (later := int(name)) > number):
        with contextlib.suppress(FileNotFoundError):
            found.append((each, _decode((folder / str(each)).read_bytes())))
    return found


def append(folder: Path, number: int, entry: AnyEntry) -> bool:
    path = folder / str(number)
    if not create(path, msgspec.json.encode(entry)):
        return False
    if last_number(folder) >= number + KEPT:  # the number was free only because it had been cleared away
        path.unlink(missing_ok=True)
        return False
    (folder / str(number - KEPT)).unlink(missing_ok=True)
    return True
