"""Keeps a rank's latest captures in a file in shared memory, which outlives the rank.

A killed rank's replicas have its weights, but not its random generators, buffers or position in the data.

The file is sparse, with a slot for each entry. Python writes the first half of a slot. A GPU comes to the same step
later, copies the entry's tensors into the second half, and then sets a flag there. An entry counts once both have.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import mmap
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....probe import descriptors
from .shards import ShardItem

SUFFIX = ".journal"
HALF_BYTES = 16 << 20  # of a slot
FACTS, SIGNATURE, BEGIN, END = range(4)
_NAMES = ("facts", "outline", "begin", "end")
_HEAD, _TAIL = struct.Struct("<7q"), struct.Struct("<q")
_NOTHING = memoryview(b"")

_mapped: dict[tuple[object, int], memoryview] = {}  # by file and offset


class TensorLayout(NamedTuple):
    """Says where a GPU puts an entry's tensors in a piece of the host's memory, which begins with its flags."""

    flags: list[int]  # one for each GPU: the value that it sets when it has finished
    tensors: list[dict[str, Any]]  # the facts of a shard's item, with `start` and `end`

    def is_complete(self, memory: Any) -> bool:
        return list(memory[: len(self.flags)]) == self.flags

    def items(self, key: str, memory: Any) -> list[ShardItem]:
        pieces = enumerate(self.tensors)
        return [ShardItem(f"{key}#{n}", facts, [bytes(memory[facts["start"] : facts["end"]])]) for n, facts in pieces]


class JournalEntry(NamedTuple):
    """One record in a rank's crash-proof log, mostly its serialised small state at the start or end of a step."""

    kind: int
    update: int
    step: int  # steps finished
    base: int  # the update at which the step began
    data: bytes
    tensors: Sequence[ShardItem] = ()  # those that `data` leaves out, as they were on a GPU

    @property
    def key(self) -> str:
        return key_of(self.kind, self.update)


def key_of(kind: int, update: int = 0) -> str:
    return f"{_NAMES[kind]}-{update}"


def update_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def as_json(value: Any) -> bytes:
    return json.dumps(value).encode()


class JournalWriter:
    """Logs a rank's small state at its last few steps to a file in shared memory, which outlives a killed rank."""

    def __init__(self, path: str) -> None:
        """Begin an empty journal. An earlier training's file is used again, since parts of it are mapped."""
        self._file = descriptors.set_aside(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        for offset in _slots(self._file.fd):
            os.pwrite(self._file.fd, bytes(_HEAD.size), offset)
        self._serials = itertools.count(1)
        self._used: dict[str, int] = {}  # the offsets of slots, by their entry's key
        self._free: list[int] = []

    @property
    def next_slot(self) -> int:
        """The offset of the slot that the next entry will take."""
        return self._free[-1] if self._free else 2 * HALF_BYTES * len(self._used)

    def put(self, entry: JournalEntry, layout: TensorLayout | None = None) -> None:
        """Write an entry. Its serial number goes before and after it, so that one which a kill cut short is known."""
        key, offset, index = entry.key, self.next_slot, as_json(layout) if layout else b""
        del self._free[-1:]
        self.drop(key)
        self._used[key], serial = offset, next(self._serials)
        tail = _HEAD.size + len(entry.data) + len(index)
        if memory := self.memory_at(offset, tail + _TAIL.size):
            _HEAD.pack_into(memory, 0, serial, *entry[:4], len(entry.data), len(index))
            memory[_HEAD.size : tail] = entry.data + index
            _TAIL.pack_into(memory, tail, serial)

    def put_json(self, kind: int, value: Any) -> None:
        self.put(JournalEntry(kind, 0, 0, 0, as_json(value)))

    def drop(self, key: str) -> None:
        """Let a later entry take this one's slot."""
        if key in self._used:
            self._free.append(self._used.pop(key))

    def memory_at(self, offset: int, size: int) -> memoryview | None:
        """Return at least `size` bytes of the file, mapped for good, or None if they do not fit in half a slot."""
        if len(memory := _mapped.get((self._file.identity, offset), _NOTHING)) >= size:
            return memory
        if size > HALF_BYTES or not self._file.intact():
            return None
        size = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        os.posix_fallocate(self._file.fd, offset, size)  # Touching a page that has no room is a bus error.
        map_file = ctypes.CDLL(None).mmap  # Python's own would keep a descriptor open for each.
        map_file.restype = ctypes.c_ssize_t
        map_file.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
        address = map_file(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self._file.fd, offset)
        if address == -1:
            return None
        memory = _mapped[self._file.identity, offset] = memoryview((ctypes.c_char * size).from_address(address)).cast(
            "B"
        )
        return memory

    def close(self) -> None:
        self._file.close()


def _slots(descriptor: int) -> range:
    return range(0, os.fstat(descriptor).st_size, 2 * HALF_BYTES)


def read(path: str) -> dict[str, JournalEntry]:
    """Return the complete entries in a journal by key. Of several with one key, only the last written counts."""
    with open(path, "rb", buffering=0) as file:
        written = sorted(filter(None, (_read_slot(file.fileno(), slot) for slot in _slots(file.fileno()))))
    newest = {key: entry for _, key, entry in written}
    return {key: entry for key, entry in newest.items() if entry}


def _read_slot(descriptor: int, slot: int) -> tuple[int, str, JournalEntry | None] | None:
    """Return a slot's serial number, key and entry. The entry is None if a GPU has not come to it."""
    head = os.pread(descriptor, _HEAD.size, slot).ljust(_HEAD.size, b"\0")
    serial, kind, update, step, base, size, index_size = _HEAD.unpack(head)
    body = os.pread(descriptor, min(size + index_size + _TAIL.size, HALF_BYTES), slot + _HEAD.size)
    if not serial or body[size + index_size :] != _TAIL.pack(serial):
        return None
    entry = JournalEntry(kind, update, step, base, body[:size])
    if not index_size:
        return serial, entry.key, entry
    layout = TensorLayout(*json.loads(body[size : size + index_size]))
    memory = os.pread(descriptor, min(max(each["end"] for each in layout.tensors), HALF_BYTES), slot + HALF_BYTES)
    whole = entry._replace(tensors=layout.items(entry.key, memory))
    return serial, entry.key, whole if layout.is_complete(memory) else None
