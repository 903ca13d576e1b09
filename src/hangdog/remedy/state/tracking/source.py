"""Reads a source file of the job for its loops, and for what its variables are computed from."""

from __future__ import annotations

import ast
import functools
import tokenize
from collections.abc import Callable, Iterator
from typing import Any

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "default_timer", "timer", "timestamp")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class FunctionSource:
    """Holds the syntax tree of a source file, with its assignments and the variables that take `resume`'s result."""

    def __init__(self, tree: ast.AST) -> None:
        self.tree, nodes = tree, list(ast.walk(tree))
        self.functions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.Lambda))]
        self.assignments = list(_assignments_in(tree))
        self.counters = {name for names, value in self.assignments if _is_resume(value) for name in names}

    def derived_from(self, origins: set[str]) -> set[str]:
        """Return these names, and those of all variables that are computed from them."""
        return self._closure(origins, lambda value, known: bool(names_in(value) & known))

    def _closure(self, known: set[str], follows: Callable[[ast.expr, set[str]], bool]) -> set[str]:
        found = known.union(*(names for names, value in self.assignments if follows(value, known)))
        return known if found == known else self._closure(found, follows)

    @functools.cached_property
    def clocks(self) -> set[str]:
        """The variables that hold a reading of a clock, or that say whether a time has come."""
        instants = self._closure(set(), _is_instant)

        def tests_time(node: ast.AST) -> bool:
            tests = (each for each in ast.walk(node) if isinstance(each, ast.Compare))
            return any(_is_instant(each, instants) for test in tests for each in ast.walk(test))

        flags = [names for names, value in self.assignments if tests_time(value)]
        for branch in (node for node in ast.walk(self.tree) if isinstance(node, ast.If) and tests_time(node.test)):
            flags += [names for names, value in _assignments_in(branch) if getattr(value, "value", None) is True]
        return instants.union(*flags)

    @functools.cached_property
    def offsets(self) -> set[str]:
        """The variables by which the job works out its place in an epoch from the result of `resume`."""
        counts = self.derived_from(self.counters)

        def divided(tree: ast.AST) -> set[str]:
            parts = (node for node in ast.walk(tree) if isinstance(getattr(node, "op", 0), (ast.Mod, ast.FloorDiv)))
            calls = (node for node in ast.walk(tree) if name_of(getattr(node, "func", tree)) == "divmod")
            return counts & {name for node in (*parts, *calls) for name in names_in(node)}

        bodies = (each for node in ast.walk(self.tree) if isinstance(node, (ast.For, ast.While)) for each in node.body)
        quotients = {name for names, value in self.assignments if divided(value) for name in names}
        return self.derived_from(quotients).union(*map(divided, bodies))

    def results_at(self, line: int) -> set[str]:
        """Return the variables to which the call of `resume` at this line is assigned as it is."""
        calls = ((names, value) for names, value in self.assignments if _is_resume(value))
        return {name for names, value in calls if line in lines_of(value) for name in names}

    def loops_of(self, name: str, first_line: int) -> list[Any]:
        """Return the `for` and `while` statements of one function, or of the module, in the order of the source."""
        scopes = (node for node in self.functions if getattr(node, "name", "") == name)
        own = [node for node in scopes if first_line in (each.lineno for each in (node, *node.decorator_list))]  # type: ignore[union-attr]
        return [loop for scope in ([self.tree] if name == "<module>" else own) for loop in _loops_in(scope)]


@functools.cache
def read(file: str) -> FunctionSource:
    with tokenize.open(file) as source:
        return FunctionSource(ast.parse(source.read()))


def lines_of(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def name_of(node: ast.AST) -> str:
    """Return the last name in a variable, an attribute or an item such as `state["step"]`, and else ""."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def names_in(node: ast.AST) -> set[str]:
    return set(map(name_of, ast.walk(node))) - {""}


def _loops_in(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.For, ast.While)):
            yield child
        if not isinstance(child, _SCOPES):
            yield from _loops_in(child)


def _assignments_in(tree: ast.AST) -> Iterator[tuple[set[str], ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                parts, values = getattr(target, "elts", [target]), getattr(node.value, "elts", ())
                for index, part in enumerate(parts):
                    is_paired = len(parts) == len(values) > 1
                    yield {name_of(part)} - {""}, values[index] if is_paired else node.value


def _is_resume(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and name_of(value.func) == "resume"


def _is_instant(node: ast.AST, known: set[str]) -> bool:
    """Return whether an expression is a point in time. The difference of two is a duration, and is not."""
    if isinstance(node, ast.Call):
        return name_of(node.func).removesuffix("_ns") in _CLOCKS and not node.args
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
        return _is_instant(node.left, known) != _is_instant(node.right, known)
    return name_of(node) in known
