"""This process's page: counters and notes that the supervisor reads without our help, even after we die."""

from __future__ import annotations

import mmap
import os

from . import descriptors, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from typing_extensions import Unpack

counters: Any = memoryview(bytearray(wire.COUNTER_BYTES)).cast("q")
notes: wire.Notes = {}

_path = ""
_file: descriptors.Owned | None = None


def create(path: str) -> None:
    """Create the memory-mapped file in which this process shares its counters and events with the supervisor."""
    global counters, _path, _file
    descriptors.remove(path)  # truncating it would crash whoever has it mapped
    lowest = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    _path, _file = path, _keep_open(lowest)
    # Written out first: touching an unbacked page on a full disk is a bus error.
    if os.pwrite(_file.fd, bytes(wire.COUNTER_BYTES), 0) == wire.COUNTER_BYTES:
        mapping = mmap.mmap(_file.fd, wire.COUNTER_BYTES)
        counters = memoryview(mapping).cast("q")
        # mmap takes a duplicate at the lowest free number, and closes that number when freed, whoever has it by then.
        _keep_for_ever(mapping)
        if descriptors.identity(lowest) == _file.identity and lowest != _file.fd:
            os.close(lowest)


def _keep_open(fd: int) -> descriptors.Owned:
    os.lseek(fd, wire.DUMP_OFFSET, os.SEEK_SET)  # only faulthandler writes at the file's position
    return descriptors.set_aside(fd)


def _keep_for_ever(value: object) -> None:
    """Keep `value` alive in a cycle through a code object, which not even the interpreter's last collection sees."""
    cycle = [value]
    cycle.append(_keep_for_ever.__code__.replace(co_consts=(cycle,)))


def detach() -> None:
    """In a forked child, stop using the file in which the parent shares its counters and events, and start empty."""
    global counters, _file
    counters = memoryview(bytearray(wire.COUNTER_BYTES)).cast("q")
    inherited, _file = _file, None
    notes.clear()  # type: ignore[attr-defined]
    if inherited:
        inherited.close()


def note(**facts: Unpack[wire.Notes]) -> None:
    """Add facts about this process, such as `rank=0`, to the file that the supervisor reads."""
    notes.update(facts)
    counters[wire.NOTES_REVISION] += 1
    written = None
    while written != counters[wire.NOTES_REVISION] and (file := usable_file()):  # again, if a thread overtook us
        written = notes["revision"] = counters[wire.NOTES_REVISION]
        data = wire.encode(notes)
        os.pwrite(file.fd, len(data).to_bytes(4, "little") + data, wire.COUNTER_BYTES)


def append(topic: Literal["exits", "remedies", "said"], item: Any, keep: int) -> None:
    """Append to the list `topic` in the file that the supervisor reads, keeping only the last `keep` items."""
    items: Any = [*notes.get(topic, ()), item][-keep:]
    notes[topic] = items
    note()


def beside(suffix: str) -> str:
    """Return the path of another of this process's files, or "" if it has none."""
    return _path and _path[: -len(wire.PAGE)] + suffix


def usable_file() -> descriptors.Owned | None:
    """Return the descriptor of this process's status file, reopened if the job has closed it; None if that fails."""
    global _file
    if _file and not _file.intact():
        try:
            descriptors.check_owner(_path)
            _file = _keep_open(os.open(_path, os.O_RDWR))
        except OSError:
            return None
    return _file
