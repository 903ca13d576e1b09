"""Reads and writes shard files. Each has named byte strings, an index in JSON, the index's length and a checksum."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

ALIGNMENT = 64
_TRAILER = struct.Struct("<QI8s")
_MAGIC = b"hangdog2"


class ShardItem(NamedTuple):
    """One named value to write to a checkpoint file: metadata such as dtype and shape, and its bytes in pieces."""

    key: str
    facts: dict[str, Any]
    chunks: Iterable[Any]  # buffers, each of which is used before the next is asked for


class DamagedState(RuntimeError):
    """Raised when a file of a saved state is missing or is not as it was written. The message names the file."""


def write(path: Path, items: Iterable[ShardItem], durable: bool = True) -> None:
    """Write a shard file, over an existing one in place. Unless `durable`, it gets no checksum and is not flushed."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        index, checksum = {}, 0

        def put(chunk: Any) -> None:
            nonlocal checksum
            file.write(chunk)
            if durable:
                if len(chunk) > 1 << 20:  # starts the write-back, which then runs while we compute
                    os.posix_fadvise(file.fileno(), file.tell() - len(chunk), len(chunk), os.POSIX_FADV_DONTNEED)
                checksum = zlib.crc32(chunk, checksum)

        for key, facts, chunks in items:
            put(bytes(-file.tell() % ALIGNMENT))
            start = file.tell()
            for chunk in chunks:
                put(chunk)
            index[key] = {**facts, "start": start, "end": file.tell()}
        put(text := json.dumps(index).encode())
        file.write(_TRAILER.pack(len(text), checksum, _MAGIC))
        file.truncate()
        if durable:
            os.fsync(file.fileno())


def seal(path: Path) -> list[int]:
    """Return a shard file's size and stored checksum, by which a manifest recognises it."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TRAILER.size))
        trailer = file.read()
    if len(trailer) < _TRAILER.size or not trailer.endswith(_MAGIC):
        raise DamagedState(f"{path} is cut short")
    return [size, _TRAILER.unpack(trailer)[1]]


class Shard:
    """Maps a shard file into memory, and gives the bytes of its items by key."""

    def __init__(self, path: Path, sealed: list[int] | None = None) -> None:
        """Open the file. With `sealed`, the size and checksum from a manifest, verify every byte of it."""
        try:
            found = seal(path)
            with open(path, "rb") as file:
                # Writable only so that torch will take it: no page is ever copied.
                self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise DamagedState(f"{path} cannot be read: {error.strerror}") from None
        body = self._data[: -_TRAILER.size]
        if sealed and (found != sealed or zlib.crc32(body) != sealed[1]):
            raise DamagedState(f"{path} is damaged: it is not what was written")
        try:
            self.index: dict[str, Any] = json.loads(bytes(body[-_TRAILER.unpack(self._data[len(body) :])[0] :]))
        except ValueError:
            raise DamagedState(f"{path} is damaged: its index cannot be read") from None

    def __getitem__(self, key: str) -> memoryview:
        return self._data[self.index[key]["start"] : self.index[key]["end"]]

    def items(self) -> list[ShardItem]:
        return [ShardItem(key, facts, [self[key]]) for key, facts in self.index.items()]
