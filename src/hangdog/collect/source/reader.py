"""Reads the job's source for what a stack does not say: the `with` blocks and loops around a line."""

import ast
import os
import stat
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...deadline import each_within
from ...libraries import is_known_by_stacks, is_users
from ...model.base import Frame, Source
from .excerpts import Excerpt
from .lock_sites import LockSite
from .loops import is_open_ended, repetition, restarted
from .syntax import Function

LARGEST_FILE = 2_000_000
MOST_LINES_KEPT = 5000
DEADLINE_S = 3


@dataclass
class SourceLine:
    """Holds a source line's text for reports, and the expressions that locate its locks in the live process."""

    source: Source
    site: dict[str, Any] = field(default_factory=dict)  # the same expressions as paths, for the probe to look up
    operands: list[tuple[str, list[Any]]] = field(default_factory=list)  # the text and path of what the line reads


class SourceReader:
    """A cache of source lines, read under a deadline. `gaps` says why a file could not be trusted or read."""

    def __init__(self, job_started: float, text_of: Callable[[str], str | None] = lambda _: None) -> None:
        """Make an empty reader. `text_of` gives the text of a file that is not on disk, such as a notebook cell."""
        self._job_started, self._text_of = job_started, text_of
        self._lines: dict[tuple[str, int], SourceLine | None] = {}
        self.gaps: dict[str, str] = {}

    def read(self, frames: Iterable[Frame]) -> dict[Frame, SourceLine]:
        """Return the line of each frame whose file can be read in time, and is unchanged since the job started."""
        frames = set(frames)
        if len(self._lines) > MOST_LINES_KEPT:
            self._lines.clear()
        missing = defaultdict(set)
        for frame in frames:
            if (frame.file, frame.line) not in self._lines:
                missing[frame.file].add(frame.line)
        for file, numbers in missing.items():  # one at a time: a syntax tree is large
            found = each_within(DEADLINE_S, lambda file: self._read_file(file, missing[file]), [file])
            self._lines.update({(file, number): found.get(file, {}).get(number) for number in numbers})
            if not found:
                self.gaps[file] = f"Reading {file} took over {DEADLINE_S} s, so its file system may be stuck."
                break
        return {frame: line for frame in frames if (line := self._lines.get((frame.file, frame.line)))}

    def _read_file(self, file: str, numbers: set[int]) -> dict[int, SourceLine]:
        if not (parsed := self.parse(file)):
            return {}
        tree, lines = parsed
        return {number: _describe(tree, lines, number, file) for number in numbers if 0 < number <= len(lines)}

    def parse(self, file: str) -> tuple[ast.Module, list[str]] | None:
        """Return a file's syntax tree and lines, or None if it cannot be read. The caller sets the deadline."""
        try:
            if not (text := self._text_of(file) or self._from_disk(file)):
                return None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse("" if is_known_by_stacks(file) else text), text.split("\n")
        except (OSError, SyntaxError, ValueError, RecursionError):
            return None

    def _from_disk(self, file: str) -> str | None:
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_FILE:
            return None
        if status.st_mtime > self._job_started + 1:
            self.gaps[file] = f"{file} was written after the job started, so its lines are not shown."
            return None
        with tokenize.open(file) as stream:
            return stream.read()


def _describe(tree: ast.Module, lines: list[str], number: int, file: str) -> SourceLine:
    """Return what a file's syntax says about one of its lines: its text, loops and locks."""
    statements = list(_statements_around(tree, number))
    scope = max((index for index, node in enumerate(statements) if isinstance(node, Function)), default=0)
    in_function, locks = statements[scope:], LockSite(tree, statements, number)
    loops = [node for node in reversed(in_function) if isinstance(node, ast.For | ast.While)]
    endless = next(filter(is_open_ended, loops), None)
    excerpt = Excerpt(tree if is_users(file) else statements[-1], lines, statements[-1], number)
    source = Source(
        text=excerpt.line,
        loops=tuple((loop.lineno, loop.end_lineno or loop.lineno) for loop in loops),
        while_line=next((loop.lineno for loop in loops if isinstance(loop, ast.While)), None),
        repeats=repetition(endless) if endless else None,
        within=locks.within,
        target=locks.target,
        statement=excerpt.whole_statement(),
        around=excerpt.lines_around() if is_users(file) else (),
    )
    iterable = restarted(endless) if endless else None
    return SourceLine(source, locks.for_probe(), locks.operands([iterable] if iterable else []))


def _statements_around(node: ast.AST, number: int) -> Iterator[ast.AST]:
    """Yield the node and each statement in it that spans the line, outermost first."""
    yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= number <= (child.end_lineno or 0):
            yield from _statements_around(child, number)
            return
