"""Writes shard files that several ranks could each write, so that each file is written by one of them.

A rank claims a file by creating its draft, and gives a heartbeat while it writes. If the heartbeat stops, the others
try to create the next draft, which only one of them can.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from . import files, shards

TAKE_OVER_S = 10.0  # from a writer whose heartbeat has stopped for so long
POLL_S = 0.05

Items = Callable[[], Iterable[shards.ShardItem]]


def write_each_once(folder: Path, wanted: Mapping[str, Items], check: Callable[[], object] = lambda: None) -> list[str]:
    """Write those files that no other rank has claimed, wait for the rest, and return the names of the former.

    `check` is called before a draft becomes the file, and raises if what was written is not to be trusted.
    """
    written: list[str] = []
    signs: dict[str, tuple[list[str], float]] = {}  # each file's drafts and heartbeats, and when they last changed
    while missing := _missing(wanted, present := files.names(folder)):
        for name in missing:
            now = [each for each in present if each.startswith(f"{name}.")]
            if name not in signs or signs[name][0] != now:
                signs[name] = now, time.monotonic()
            drafts = (f"{name}.draft{number}" for number in itertools.count())
            draft = folder / next(each for each in drafts if each not in now)
            if (not now or time.monotonic() > signs[name][1] + TAKE_OVER_S) and files.claim(draft):
                if _write(draft, folder / name, wanted[name], check):
                    written.append(name)
                break
        else:
            time.sleep(POLL_S)
    return written


def _missing(wanted: Iterable[str], present: list[str]) -> list[str]:
    """Return the files that are yet to be finished, from a random one on, so that few ranks try for the same."""
    missing = sorted(set(wanted).difference(present))
    first = os.urandom(1)[0] % max(1, len(missing))  # `random` is the job's.
    return missing[first:] + missing[:first]


def _write(draft: Path, path: Path, items: Items, check: Callable[[], object]) -> bool:
    """Write a draft and make it the file. Return False if another rank has finished that first."""
    try:
        if path.name not in files.names(path.parent):
            with beating(path, items()) as followed:
                shards.write(draft, followed)
                check()
                if path.name not in files.names(path.parent):
                    os.replace(draft, path)
                    return True
        return False
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def beating(path: Path, items: Iterable[shards.ShardItem]) -> Iterator[Iterable[shards.ShardItem]]:
    """Yield the items, and give a heartbeat beside `path` for as long as their bytes keep coming."""
    with files.WriterHeartbeat(path) as heartbeat:
        yield (item._replace(chunks=heartbeat.follow(item.chunks)) for item in items)
