"""Defines the small pieces that every other record is made of."""

from typing import Literal

import msgspec

from .branches import Branch
from .release_sites import Release


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """Serves as the base of the structs that record a job's state. They hold no cycles, so skipping GC halves cost."""


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str = ""

    @property
    def key(self) -> str:
        """Return `file:line`, the key of this frame's source line in `Evidence.sources`."""
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]  # innermost first


class Quote(msgspec.Struct, frozen=True, gc=False):
    """Holds one line of a log, with its file and line number, for a report to cite."""

    file: str
    line: int
    text: str


class Repetition(Record):
    """Says what a loop with no fixed end does in each turn: it begins an iterable anew, or polls something."""

    kind: Literal["restarts", "lock file", "file", "worker", "collective"]
    subject: str = ""  # the iterable or the test, as the source spells it


class Source(Record):
    """Holds the text of one line of the job's source, and the loops, `if`s and `with` blocks around it."""

    text: str
    rank_condition: int | None = None  # line of the test on the rank that this line runs under
    loops: tuple[tuple[int, int], ...] = ()  # first and last line of each loop around it, innermost first
    while_line: int | None = None  # of the innermost of those that is a `while`
    repeats: Repetition | None = None  # what the innermost loop with no fixed end does
    within: tuple[str, ...] = ()  # the expressions of the `with` blocks around it
    target: str | None = None  # what the line enters or calls a blocking method on, such as `self.lock`
    branch: Branch | None = None  # that begins on this line
    fed_by: tuple[int, ...] = ()  # the lines of the branches that decide whether something is set that it reads
    released_at: tuple[Release, ...] | None = None  # what would end a wait on this line; None: not known
    sets_up: str = ""  # the name by which it asks for a framework's feature, such as `EarlyStopping`
    statement: str = ""  # the whole of it on one line, where it has several
    around: tuple[tuple[int, str], ...] = ()  # in the job's own files: the lines near it, with their numbers


class UsageError(Exception):
    """Raised for a failure that the user can fix. Its text names the cause and is printed without a traceback."""
