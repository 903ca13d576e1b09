"""Keeps work that is done again from being written twice, or with false values, to the job's own files.

The job's files are never cut. Each capture has how much the job had written to each of its text files, and what a file
holds beyond that is not written a second time. While the job is on its way back to the saved point, with weights that
it did not have there before, it overwrites no file. A log that it has emptied by opening it gets its lines back.

Holes: files that a library or native code writes, bar TensorBoard's (see `tensorboard`).
"""

from __future__ import annotations

import _thread
import builtins
import contextlib
import io
import os
import re
import sys
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ....probe import hooks, lifecycle
from ..tensors import replicas
from ..tracking import frames, resumes

MOST_FILES, MOST_BYTES = 32, 1 << 22  # files that are followed, and bytes of each that are held in memory
FLUSH_S = 1.0
_NUMBER = re.compile(r"\d[\d.]*(e[-+]?\d+)?")
# A line of the same step may differ in a date, a time of day or a duration, and in no whole number.
_TIMES = r"(?:\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\d+\.\d+(?:e[-+]\d+)?)"
_OPEN_FOR_OTHERS = ("pathlib", "logging", "shutil", "codecs", "numpy")
_open = builtins.open


class _Log:
    """Counts what the job writes to one file, and knows what it need not write again."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.found = self.size = os.path.getsize(path) if os.path.exists(path) else 0
        self.file: Callable[[], Any] = lambda: None  # as it was opened last
        self.appends = True
        self.emptied: bytes | None = None  # what it held when the job first opened it with "w"
        self.repeated = ""  # what the last attempt wrote after the saved point

    def is_open(self) -> bool:
        return not getattr(self.file(), "closed", True)

    def read(self, start: int = 0) -> bytes:
        with _open(self.path, "rb") as file:
            return os.pread(file.fileno(), MOST_BYTES, start)

    def is_due(self, text: str) -> bool:
        """Return whether this text is to be written, and count it if so."""
        if is_repeating and self.path in _saved:
            return False
        if self.repeated and (same := re.match(_TIMES.join(map(re.escape, re.split(_TIMES, text))), self.repeated)):
            self.repeated = self.repeated[same.end() :]
            return False
        if self.repeated and _without_numbers(self.repeated[: 4 * len(text)]).startswith(_without_numbers(text)):
            self._tell("has lines of work that was done again, which cannot be taken back")
        self.repeated, self.size = "", self.size + len(text.encode(errors="replace"))
        return True

    def go_on_from(self, size: int) -> None:
        if size > (self.found if self.emptied is None else len(self.emptied)):
            self._tell("lacks lines that the last attempt wrote")
        elif self.emptied is None and self.found > size:
            self.repeated = self.read(size)[: self.found - size].decode(errors="replace")
        elif self.emptied and size:
            self._refill(self.emptied[:size].splitlines(keepends=True))
        self.emptied = None

    def _refill(self, lines: list[bytes]) -> None:
        """Write these lines of the last attempt, but for a header that this one has written too."""
        file: Any
        with contextlib.nullcontext(self.file()) if self.is_open() else _open(self.path, "a") as file:
            file.flush()
            for line in self.read().splitlines(keepends=True):
                is_same = lines and _without_numbers(repr(lines[0])) == _without_numbers(repr(line))
                lines = lines[1:] if is_same else lines
            self.size += file.buffer.write(b"".join(lines))
            file.flush()

    def _tell(self, what: str) -> None:
        resumes.tell(f"{os.path.basename(self.path)} {what}")


class TextIOWrapper(io.TextIOWrapper):
    """A text file of the job's, whose writes are counted."""

    log: _Log

    def write(self, text: str) -> int:
        is_due = type(text) is not str or self.closed or hooks.quietly(self.log.is_due, text) is not False
        return super().write(text) if is_due else len(text)


class _Open:
    """Stands in for `open`. Like that, and unlike a function, it does not become a method when a class holds it."""

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = hooks.quietly(_path_to_follow, file, mode) if mode not in ("r", "rb") else None
        if path and "w" in mode and path not in _saved and hooks.quietly(_is_kept, path):
            file, path = os.devnull, None
        log = hooks.quietly(_log_of, path, mode) if path else None
        try:
            opened = _open(file, mode, *args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        if log and type(opened) is io.TextIOWrapper:
            settings: Any = opened.encoding, opened.errors, kwargs.get("newline", args[3] if args[3:] else None)
            by_line = bool(opened.line_buffering)
            opened = TextIOWrapper(opened.detach(), *settings, line_buffering=by_line)  # type: ignore[misc]
            vars(opened).update(log=log, mode=mode)
        if log:
            log.file = weakref.ref(opened)
        return opened

    def __reduce__(self) -> str:
        return "open"


is_repeating = False  # The job is on its way back to the saved point.
_logs: dict[str, _Log] = {}
_saved: dict[str, int] = {}
_new: set[str] = set()  # files that it has made meanwhile


def install() -> None:
    builtins.open = io.open = hooks.disguise(_Open(), _open)
    builtins.open.__module__ = "builtins"  # `pickle` looks for it there, and `_io` still has the original.
    _spare_kept_files(torch, "save", "f")
    hooks.after_import("safetensors.torch", lambda module: _spare_kept_files(module, "save_file", "filename"))
    for name in ("rename", "replace"):
        _spare_from_renaming(name)
    os.register_at_fork(after_in_child=lambda: expect({}))


def _spare_kept_files(owner: Any, name: str, keyword: str) -> None:
    stock = getattr(owner, name)

    def save(*args: Any, **kwargs: Any) -> Any:
        try:
            is_kept = hooks.quietly(_is_kept, args[1] if args[1:] else kwargs.get(keyword))
            return None if is_kept else stock(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(owner, name, save)


def sizes() -> dict[str, int]:
    """Return how many bytes the job has written to each file to which it may add more."""
    return {path: log.size - len(log.repeated) for path, log in _logs.items() if log.appends or log.is_open()}


def flush(writers: list[Any]) -> None:
    """Write out what the job's logs and these writers buffer, as it may be killed next. A stuck one is left behind."""
    files = [log.file() for log in list(_logs.values()) if log.is_open()] + writers
    done = _thread.allocate_lock()

    def flush_all() -> None:
        for file in files:
            hooks.attempt(file.flush)
        done.release()

    if files and done.acquire():
        _thread.start_new_thread(flush_all, ())
        done.acquire(timeout=FLUSH_S)


def expect(saved: dict[str, int]) -> None:
    """Take note of the sizes that the job's files had at the point from which it goes on."""
    global is_repeating, _saved
    is_repeating, _saved = False, saved
    _new.clear()


def arrive() -> None:
    """Let the job write again, but not what its files hold already."""
    saved, made = _saved, [os.path.basename(path) for path in sorted(_new) if os.path.exists(path)]
    resumes.tell(*(f"the job wrote {name} on its way back to the saved step, with later weights" for name in made))
    expect({})
    for path, size in saved.items():
        _logs.setdefault(path, _Log(path)).go_on_from(size)


def _without_numbers(text: str) -> str:
    return _NUMBER.sub("0", text)


def _is_kept(file: Any) -> bool:
    """Return whether a file that the job is about to overwrite is to stay as it is."""
    if not (is_repeating and isinstance(file, (str, os.PathLike))):
        return False
    if not os.path.exists(file):
        _new.add(os.path.abspath(file))
    return os.path.isfile(file) and os.path.abspath(file) not in _new


def _spare_from_renaming(name: str) -> None:
    """Keep a file that the job would replace with one that it has written on its way back, as a safe save does."""
    stock = getattr(os, name)

    def rename(src: Any, dst: Any, **kwargs: Any) -> None:
        try:
            if _new and not kwargs and os.path.abspath(src) in _new and hooks.quietly(_is_kept, dst):
                os.remove(src)
            else:
                stock(src, dst, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(os, name, rename)


def _path_to_follow(file: Any, mode: str) -> str | None:
    """Return the path of a regular file that the job's own code opens for writing, or None for any other."""
    if not (isinstance(file, (str, os.PathLike)) and {"w", "a"} & set(mode)):
        return None
    frame = sys._getframe(3)  # beyond `hooks.quietly` and `open`
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _OPEN_FOR_OTHERS:
        frame = frame.f_back
    path = os.path.abspath(os.fsdecode(file))
    is_regular = not path.startswith(("/dev/", "/proc/")) and (os.path.isfile(path) or not os.path.exists(path))
    return path if is_regular and frames.is_jobs_module(frame.f_globals) else None


def _contents_before(log: _Log) -> bytes:
    """Return what a file held before the job emptied it, also if another rank of this node has just done that."""
    shared = Path(lifecycle._folder, f"emptied-{zlib.crc32(os.fsencode(log.path)):x}")
    if not (contents := log.read() if log.found else b""):
        return shared.read_bytes() if os.path.exists(log.path) and shared.exists() else b""
    if replicas.rank_and_world()[1] > 1 or "RANK" in os.environ:
        with _open(draft := f"{shared}.{os.getpid()}", "wb") as file:
            file.write(contents)
        os.replace(draft, shared)
    return contents


def _log_of(path: str, mode: str) -> _Log | None:
    if is_new := path not in _logs:
        if len(_logs) >= MOST_FILES:
            del _logs[min(_logs, key=lambda key: (_logs[key].is_open(), _logs[key].appends))]
        _logs[path] = _Log(path)
    log = _logs[path]
    if "w" in mode:
        log.emptied = _contents_before(log) if is_new and "b" not in mode else log.emptied or b""
        log.size, log.repeated = 0, ""
    log.appends = "w" not in mode
    return log
