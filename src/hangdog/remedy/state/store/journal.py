"""Keeps a rank's latest captures in a file in shared memory, which outlives the rank.

A killed rank's replicas have its weights, but not its random generators or its position in the data.
"""

from __future__ import annotations

import itertools
import json
import os
import struct
from typing import Any, NamedTuple

from ....probe import descriptors

SUFFIX = ".journal"
SLOT_BYTES = 16 << 20  # the file is sparse
KEPT = 3  # of each kind: ranks may be an update apart, and one may be half written
FACTS, SIGNATURE, BEGIN, END = range(4)
_KINDS = 4
_HEAD, _TAIL = struct.Struct("<5q"), struct.Struct("<q")


class JournalEntry(NamedTuple):
    """One record in a rank's crash-proof log, mostly its serialised small state at the start or end of a step."""

    kind: int
    update: int
    step: int  # steps finished
    base: int  # the update at which the step began
    data: bytes

    @property
    def key(self) -> str:
        return key_of(self.kind, self.update)


def key_of(kind: int, update: int = 0) -> str:
    return f"{('facts', 'outline', 'begin', 'end')[kind]}-{update}"


def as_json(value: Any) -> bytes:
    return json.dumps(value).encode()


class JournalWriter:
    """Logs a rank's small state at its last few steps to a file in shared memory, which outlives a killed rank."""

    def __init__(self, path: str) -> None:
        descriptors.remove(path)
        self._file = descriptors.set_aside(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        self._serials = itertools.count(1)
        self._turns = [0] * _KINDS

    def put(self, entry: JournalEntry) -> None:
        """Write an entry. Its serial number goes before and after it, so that one which a kill cut short is known."""
        if len(entry.data) + _HEAD.size + _TAIL.size > SLOT_BYTES or not self._file.intact():
            return
        serial, self._turns[entry.kind] = next(self._serials), (self._turns[entry.kind] + 1) % KEPT
        head = _HEAD.pack(serial, entry.update, entry.step, entry.base, len(entry.data))
        offset = (entry.kind * KEPT + self._turns[entry.kind]) * SLOT_BYTES
        os.pwrite(self._file.fd, b"".join((head, entry.data, _TAIL.pack(serial))), offset)

    def put_json(self, kind: int, value: Any) -> None:
        self.put(JournalEntry(kind, 0, 0, 0, as_json(value)))

    def close(self) -> None:
        self._file.close()


def read(path: str) -> dict[str, JournalEntry]:
    """Return the complete entries in a journal by key. Of several with one key, the last written counts."""
    found = []
    with open(path, "rb", buffering=0) as file:
        for slot in range(_KINDS * KEPT):
            file.seek(slot * SLOT_BYTES)
            serial, update, step, base, size = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
            data = file.read(min(size, SLOT_BYTES))
            if serial and file.read(_TAIL.size) == _TAIL.pack(serial):
                found.append((serial, JournalEntry(slot // KEPT, update, step, base, data)))
    return {entry.key: entry for _, entry in sorted(found)}
