"""Finds the files to read and hands out their bytes in blocks, whatever they are packed in."""

import codecs
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

from ...model.base import UsageError

BLOCK = 2**20
MOST_BYTES = 16 * 2**30
MOST_FILES = 20_000
_GZIP = b"\x1f\x8b"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class NotALog(UsageError):
    """Raised for a file that cannot be read as a log. One that was only found in a folder is then skipped."""

    def __init__(self, text: str, empty: bool = False) -> None:
        super().__init__(text)
        self.empty = empty


class File(NamedTuple):
    path: str
    size: int | None  # None for a pipe
    named: bool  # by the user, rather than found in a folder

    @property
    def name(self) -> str:
        return "<stdin>" if self.path == "-" else os.fsencode(self.path).decode(errors="replace")


class Inputs:
    def __init__(self, paths: Sequence[str], on_progress: Callable[[int, int | None], None]) -> None:
        found: dict[str, File] = {}
        for file in chain.from_iterable(map(_find, paths)):
            found.setdefault(os.path.realpath(file.path), file)
            if len(found) > MOST_FILES:
                raise UsageError(f"more than {MOST_FILES} files: name only the logs of one job")
        if not found:
            raise UsageError(f"no files to read in {', '.join(paths) or 'the arguments'}")
        self.files = list(found.values())
        _check_size(sum(file.size or 0 for file in self.files if file.named))
        sizes = [file.size for file in self.files if file.size is not None]
        self._total = sum(sizes) if len(sizes) == len(self.files) else None
        self._on_progress = on_progress
        self._done = self._unpacked = 0

    @contextmanager
    def open(self, file: File) -> Iterator[tuple[bytes, Iterator[bytes]]]:
        """Open a file, and yield its first block and an iterator over all its blocks, unpacked and in UTF-8."""
        start = self._done
        try:
            with nullcontext(sys.stdin.buffer) if file.path == "-" else open(file.path, "rb") as raw:
                blocks = self._blocks(io.BufferedReader(_Counted(raw, self._advance), BLOCK))
                head = next(blocks, b"")
                yield head, chain([head], blocks)
        except (zlib.error, gzip.BadGzipFile) as error:
            raise NotALog(f"{file.name} is a damaged gzip file ({error})") from error
        except OSError as error:
            raise NotALog(f"cannot read {file.name}: {error.strerror or error}") from error
        finally:
            self._advance(max(0, start + (file.size or 0) - self._done))

    def _advance(self, count: int) -> None:
        self._done += count
        self._on_progress(self._done, self._total)

    def _blocks(self, stream: Any) -> Iterator[bytes]:
        if stream.peek(2).startswith(_GZIP):
            stream = io.BufferedReader(_Counted(_Gzip(fileobj=stream), lambda count: None), BLOCK)
        if (start := stream.peek(4)).startswith(_BYTE_ORDER_MARKS):
            stream = codecs.EncodedFile(stream, "utf-8", json.detect_encoding(start), "replace")
        while block := stream.read(BLOCK):
            self._unpacked += len(block)
            _check_size(self._unpacked)
            yield block


class _Counted(io.RawIOBase):
    def __init__(self, source: Any, on_read: Callable[[int], None]) -> None:
        self._source, self._on_read = source, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._source.readinto(buffer)
        self._on_read(count)
        return count


class _Gzip(gzip.GzipFile):
    """Reads a gzip stream as far as its data goes, since a job that is killed leaves it unfinished."""

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.read1(len(buffer))
        except EOFError:
            return 0
        buffer[: len(data)] = data
        return len(data)


def read_whole(name: str, blocks: Iterator[bytes], most: int, kind: str) -> bytes:
    """Join a file's blocks. Raises NotALog if they exceed `most` bytes, which is the limit for that `kind` of file."""
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > most:
            raise NotALog(f"{name} is larger than the limit of {most >> 20} MiB for {kind}")
    return bytes(data)


def _check_size(count: int) -> None:
    if count > MOST_BYTES:
        raise UsageError(f"the logs are larger than the limit of {MOST_BYTES >> 30} GiB: pass their end (tail -c 1G)")


def _find(path: str) -> Iterator[File]:
    if path == "-":
        yield File(path, None, named=True)
        return
    try:
        status = os.stat(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if not stat.S_ISDIR(status.st_mode):
        yield File(path, status.st_size if stat.S_ISREG(status.st_mode) else None, named=True)
        return
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            inner = os.path.join(folder, name)
            # A script quotes the very messages that it would print.
            if not name.startswith(".") and not name.endswith((".py", ".sh")) and os.path.isfile(inner):
                yield File(inner, os.path.getsize(inner), named=False)
