"""Reads the job's source for what a stack does not say: the `with` blocks, loops and conditions around a line."""

import ast
import os
import re
import stat
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..deadline import each_within
from ..model.base import Frame, Source
from .secrets import HIDDEN, scrub_source

LARGEST_FILE = 2_000_000
LONGEST_LINE = 160
MOST_LINES_KEPT = 5000
DEADLINE_S = 3

_RANK = re.compile(
    r"(?i)(?:^|_)(?:(?:local|global|node|world)?rank(?:_?(?:0|zero))?|master|chief|leader|primary|process_index"
    r"|main_process|is_main|global_zero|process_zero|proc_?id)(?:$|_only|_process|_node|_rank|_worker)"
)
_BLOCKING = {"acquire", "__enter__", "get", "wait"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Line:
    source: Source
    site: dict[str, Any] = field(default_factory=dict)  # the same expressions as paths, for the probe to look up


class SourceReader:
    def __init__(self, job_started: float) -> None:
        self._job_started = job_started
        self._lines: dict[tuple[str, int], Line | None] = {}
        self.gaps: dict[str, str] = {}

    def read(self, frames: Iterable[Frame]) -> dict[Frame, Line]:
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

    def _read_file(self, file: str, numbers: set[int]) -> dict[int, Line]:
        try:
            status = os.stat(file)
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_FILE:
                return {}
            if status.st_mtime > self._job_started + 1:
                self.gaps[file] = f"{file} was written after the job started, so its lines are not shown."
                return {}
            with tokenize.open(file) as stream:
                text = stream.read()
            # torch's waits are known by their stacks, and its files are slow to parse.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("" if "-packages/torch/" in file else text)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return {}
        lines = text.split("\n")
        return {number: _describe(tree, number, lines[number - 1]) for number in numbers if 0 < number <= len(lines)}


def _describe(tree: ast.Module, number: int, text: str) -> Line:
    path = list(_statements_around(tree, number))
    scope = max((index for index, node in enumerate(path) if isinstance(node, _Function)), default=0)
    owner = next((node.name for node in reversed(path) if isinstance(node, ast.ClassDef)), "")
    inner, last = path[scope:], path[-1]

    withs = [node for node in inner if isinstance(node, ast.With | ast.AsyncWith)]
    within = [item.context_expr for node in withs if number >= node.body[0].lineno > node.lineno for item in node.items]
    site: dict[str, Any] = {"within": [_path(expression, owner) for expression in within]}
    targets: list[ast.expr] = []
    if isinstance(last, ast.With):
        targets = [item.context_expr for item in last.items]
        site.update(entering=[_path(each, owner) for each in targets], header=(last.lineno, last.body[0].lineno - 1))
    calls = [call.func for call in _own_nodes(last) if isinstance(call, ast.Call)]
    site["calls"] = list(filter(None, (_path(call, owner) for call in calls)))
    targets += [call.value for call in calls if isinstance(call, ast.Attribute) and call.attr in _BLOCKING]

    loops = [node for node in reversed(inner) if isinstance(node, ast.For | ast.While)]
    source = Source(
        text=scrub_source(_from_outside_strings(last, number, text).strip())[:LONGEST_LINE],
        rank_condition=_rank_condition(tree, inner, number),
        loops=tuple((loop.lineno, loop.end_lineno or loop.lineno) for loop in loops),
        within=tuple(scrub_source(ast.unparse(expression)) for expression in within if _path(expression, owner)),
        target=next((scrub_source(ast.unparse(target)) for target in targets if _path(target, owner)), None),
    )
    return Line(source, site)


def _from_outside_strings(statement: ast.AST, number: int, text: str) -> str:
    """The line, with any start hidden that lies inside a string from an earlier line."""
    for node in _own_nodes(statement):
        if isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno < number <= (node.end_lineno or 0):
            rest = text.encode()[node.end_col_offset :].decode() if number == node.end_lineno else ""
            return f'"{HIDDEN}"{rest}'
    return text


def _statements_around(node: ast.AST, number: int) -> Iterator[ast.AST]:
    """Outermost first."""
    yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= number <= (child.end_lineno or 0):
            yield from _statements_around(child, number)
            return


def _own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Its expressions, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from ast.walk(child)


def _path(node: ast.expr, owner: str) -> list[Any] | None:
    """An expression that can be looked up without running anything, in the form of `probe.objects.resolve`."""
    if isinstance(node, ast.Name):
        return [node.id]
    if not isinstance(node, ast.Attribute | ast.Subscript) or not (head := _path(node.value, owner)):
        return None
    if isinstance(node, ast.Attribute):
        private = node.attr.startswith("__") and not node.attr.endswith("__")
        return [*head, (".", f"_{owner.lstrip('_')}{node.attr}" if private else node.attr)]
    if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, int | str):
        return [*head, ("[", node.slice.value)]
    return [*head, ("[name", node.slice.id)] if isinstance(node.slice, ast.Name) else None


def _rank_condition(tree: ast.Module, path: list[ast.AST], number: int) -> int | None:
    """An `if` on the rank around the line, an early exit on the rank before it, or a decorator for one rank."""
    tests: list[ast.expr] = []
    for node in reversed(path):
        if isinstance(node, ast.If) and number >= node.body[0].lineno:
            tests.append(node.test)
        earlier = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.If))
        tests += [
            child.test
            for child in earlier
            if (child.end_lineno or 0) < number and isinstance(child.body[-1], ast.Return | ast.Continue)
        ]
        tests += node.decorator_list if isinstance(node, _Function) else []
    tests += [node.test for node in _own_nodes(path[-1]) if isinstance(node, ast.IfExp)]
    if not tests:
        return None
    derived = {
        name
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and _compares_rank(node.value)
        for target in node.targets
        for name in _names(target) - {"self"}
    }
    return next(
        (test.lineno for test in tests if any(name in derived or _RANK.search(name) for name in _names(test))), None
    )


def _compares_rank(value: ast.expr) -> bool:
    return isinstance(value, ast.Compare | ast.BoolOp) and any(_RANK.search(name) for name in _names(value))


def _names(expression: ast.AST) -> set[str]:
    found = set()
    for node in ast.walk(expression):
        name = node.id if isinstance(node, ast.Name) else getattr(node, "attr", None) or getattr(node, "value", None)
        if isinstance(name, str):
            found.add(name)
    return found
