"""Reads and writes shard files. Each has named byte strings, an index in JSON, the index's length and a checksum.

An item that is `left_out` has only a checksum in place of its bytes. Those are in a second file, if there was time.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import files

ALIGNMENT = 64
READ_BYTES = 1 << 20
_TRAILER = struct.Struct("<QI8s")
_MAGIC = b"hangdog2"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class ShardItem(NamedTuple):
    """One named value to write to a checkpoint file: metadata such as dtype and shape, and its bytes in pieces."""

    key: str
    facts: dict[str, Any]
    chunks: Iterable[Any]  # buffers, each of which is used before the next is asked for


class DamagedState(RuntimeError):
    """Raised when a file of a saved state is not as it was written. The message names the file."""


def _body(items: Iterable[ShardItem]) -> Iterator[Any]:
    """Yield the bytes of a shard file up to its trailer. The last chunk is the index."""
    index, end = {}, 0
    for key, facts, chunks in items:
        yield (padding := bytes(-end % ALIGNMENT))
        start = end = end + len(padding)
        for chunk in chunks:
            end += len(chunk)
            yield chunk
        index[key] = {**facts, "start": start, "end": end}
    yield json.dumps(index).encode()


def write(path: Path, items: Iterable[ShardItem], durable: bool = True) -> None:
    """Write a shard file, over an existing one in place. Unless `durable`, it gets no checksum and is not flushed."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        checksum = 0
        for chunk in _body(items):
            file.write(chunk)
            if durable:
                if len(chunk) > 1 << 20:  # starts the write-back, which then runs while we compute
                    os.posix_fadvise(file.fileno(), file.tell() - len(chunk), len(chunk), os.POSIX_FADV_DONTNEED)
                checksum = zlib.crc32(chunk, checksum)
        file.write(_TRAILER.pack(len(chunk), checksum, _MAGIC))
        file.truncate()
        if durable:
            os.fsync(file.fileno())


def checksum_of(chunks: Iterable[Any]) -> int:
    return functools.reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), chunks, 0)


def has_items(path: Path, items: Iterable[ShardItem]) -> bool:
    """Return whether a shard file holds just these items, by the checksum of all their bytes."""
    return checksum_of(_body(items)) == seal(path)[1]


def left_out(item: ShardItem) -> ShardItem:
    """Return an item that stores a checksum of this one's bytes in their place."""

    def chunks() -> Iterator[bytes]:
        checksum = 0
        for chunk in item.chunks:
            checksum = zlib.crc32(chunk, checksum)
            yield b""  # The writer's heartbeat needs to see progress.
        yield checksum.to_bytes(4, "little")

    return ShardItem(item.key, {**item.facts, "left_out": True}, chunks())


def full_version(path: Path) -> Path:
    """Return the file for the bytes that are left out of this shard. States that leave out the same use one name."""
    size, checksum = seal(path)
    return path.with_name(f"ranks-frozen-{size:x}-{checksum:x}.shard")


def seal(path: Path) -> list[int]:
    """Return a shard file's size and stored checksum, by which a manifest recognises it."""
    size, trailer = files.read(path, _size_and_trailer)
    if len(trailer) < _TRAILER.size or not trailer.endswith(_MAGIC):
        raise DamagedState(f"{path} is cut short")
    return [size, _TRAILER.unpack(trailer)[1]]


def _size_and_trailer(path: Path) -> tuple[int, bytes]:
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TRAILER.size))
        return size, file.read()


def _checksum_on_disk(path: Path) -> int:
    """Return the checksum of a shard file's body. It is read and not mapped, so that a failure raises no signal."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size - _TRAILER.size
        return checksum_of(file.read(min(READ_BYTES, size - start)) for start in range(0, size, READ_BYTES))


def _verify(path: Path, sealed: list[int]) -> None:
    """Raise DamagedState unless the file has this size and checksum, if need be at a second read past the cache."""
    for _ in range(2):
        with contextlib.suppress(DamagedState):
            if seal(path) == sealed and files.read(path, _checksum_on_disk) == sealed[1]:
                return
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    raise DamagedState(f"{path} is damaged: it is not what was written")


def _mapped(path: Path) -> memoryview:
    """Map a file read-only, as a buffer that claims to be writable, since torch warns of any other.

    A writable mapping would count in full against RLIMIT_DATA and strict overcommit, in every rank.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


class Shard:
    """Maps a shard file into memory, and gives the bytes of its items by key. They must not be written to."""

    def __init__(self, path: Path, sealed: list[int] | None = None) -> None:
        """Open the file, or raise OSError. With `sealed`, the size and checksum from a manifest, verify every byte."""
        _verify(path, sealed) if sealed else seal(path)
        self._path, self._data = path, files.read(path, _mapped)
        body = self._data[: -_TRAILER.size]
        try:
            self.index: dict[str, Any] = json.loads(bytes(body[-_TRAILER.unpack(self._data[len(body) :])[0] :]))
        except ValueError:
            raise DamagedState(f"{path} is damaged: its index cannot be read") from None

    def __getitem__(self, key: str) -> memoryview:
        """Return the bytes of an item, which must be `has_bytes`."""
        if not self.index[key].get("left_out"):
            return self._stored(key)
        if not self._full or not self.stands_for(key, [self._full[key]]):
            raise DamagedState(f"{full_version(self._path)} is damaged: `{key}` is not what was saved")
        return self._full[key]

    def has_bytes(self, key: str) -> bool:
        """Return whether an item's bytes were saved, in this file or in the one for those that it leaves out."""
        return not self.index[key].get("left_out") or bool(self._full)

    def stands_for(self, key: str, chunks: Iterable[Any]) -> bool:
        """Return whether an item was left out, and these are the bytes that it had."""
        is_left_out = bool(self.index[key].get("left_out"))
        return is_left_out and checksum_of(chunks) == int.from_bytes(self._stored(key), "little")

    def _stored(self, key: str) -> memoryview:
        return self._data[self.index[key]["start"] : self.index[key]["end"]]

    @functools.cached_property
    def _full(self) -> Shard | None:
        path = full_version(self._path)
        return Shard(path) if path.name in files.names(path.parent) else None

    def items(self) -> list[ShardItem]:
        return [ShardItem(key, facts, [self._stored(key)]) for key, facts in self.index.items()]
