"""Reads from the source which locks one line takes, and which are held there.

The probe gets each expression as a path, which it can look up in a frame without running any code. A report, and a job
without a probe, get its text.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ..secrets import scrub_source
from .syntax import Function, dotted, own_nodes

_MOST_OPERANDS = 16
_BLOCKING = {"acquire", "__enter__", "get", "wait"}
_CONSTRUCTORS = {"__init__", "__post_init__", "__setstate__", "_at_fork_reinit", "_after_fork", "_reset"}
_REARRANGES = {
    "reverse",
    "sort",
    "rotate",
    "shuffle",
    "insert",
    "appendleft",
    "pop",
    "popleft",
    "remove",
    "clear",
    "update",
}
_LIKE_A_LOCK = re.compile(r"(?i)(?<![bc])lock|mutex")


class LockSite:
    def __init__(self, tree: ast.Module, statements: list[ast.AST], number: int) -> None:
        """Find the locks taken at or around source line `number`. `statements` span that line, outermost first."""
        self._tree = tree
        scope = max((index for index, node in enumerate(statements) if isinstance(node, Function)), default=0)
        self._class = next((node.name for node in reversed(statements) if isinstance(node, ast.ClassDef)), "")
        self._around, self._number = statements[scope:], number
        withs = [node for node in self._around if isinstance(node, ast.With | ast.AsyncWith)]
        on_the_line = [node for node in withs if number <= _header_end(node)]
        self._within = [item.context_expr for node in withs if node not in on_the_line for item in node.items]
        bodies = (node for each in withs for statement in each.body for node in ast.walk(statement))
        self._assigned_inside = {n.id for n in bodies if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self._entering = next((node for node in on_the_line if isinstance(node, ast.With)), None)
        self._callees = [callee for node in dict.fromkeys([*on_the_line, statements[-1]]) for callee in _callees(node)]

    @property
    def within(self) -> tuple[str, ...]:
        return self._spelled(self._within)

    @property
    def target(self) -> str | None:
        """Return the expression that the line enters with `with`, or calls a blocking method on."""
        entered = [item.context_expr for item in self._entering.items] if self._entering else []
        methods = [each for each in self._callees if isinstance(each, ast.Attribute) and each.attr in _BLOCKING]
        return next(iter(self._spelled(entered + [method.value for method in methods])), None)

    def for_probe(self) -> dict[str, Any]:
        changed = _rebound(self._tree) | _rearranged(self._tree) | self._assigned_inside
        moved = [each for each in self._within if not changed.isdisjoint(_names(each))]
        site: dict[str, Any] = {
            "within": self._paths([each for each in self._within if each not in moved]),
            "calls": self._paths(self._callees),
            "managers": self._paths([each.func for each in self._within if isinstance(each, ast.Call)]),
            "acquired": self._paths([*self._acquired(), *moved]),
        }
        if entering := self._entering:
            site["entering"] = [_path(item.context_expr, self._class) for item in entering.items]
            site["header"] = (entering.lineno, _header_end(entering))
            if entering.body[0].lineno == self._number:
                site["body"] = (self._number, entering.body[0].col_offset)
        return {key: value for key, value in site.items() if value}

    def operands(self, also: list[ast.expr]) -> list[tuple[str, list[Any]]]:
        """Return the text and the path of each variable or attribute that the line, or one of `also`, reads."""
        nodes = [*own_nodes(self._around[-1]), *(node for each in also for node in ast.walk(each))]
        read = (each for each in nodes if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Load))
        paths = ((each, _path(each, self._class)) for each in read)
        return list({scrub_source(ast.unparse(each)): path for each, path in paths if path}.items())[:_MOST_OPERANDS]

    def _acquired(self) -> list[ast.expr]:
        """Return the locks on which the function called `acquire()` before this line, and not yet `release()`."""
        if not _has_lock_calls(self._tree):  # The walk below is repeated for each line that is read.
            return []
        held: dict[str, ast.expr] = {}
        for statement, loops in _up_to(self._around[0], self._number, {}):
            for method, lock in _lock_calls(statement):
                whole = loops.get(lock.id) if isinstance(lock, ast.Name) else None
                if method == "release":
                    held.pop(ast.dump(whole or lock), None)
                elif whole or statement is not self._around[-1]:
                    held[ast.dump(whole or lock)] = whole or lock
        return list(held.values())

    def _paths(self, expressions: list[ast.expr]) -> list[list[Any]]:
        return [path for each in expressions if (path := _path(each, self._class))]

    def _spelled(self, expressions: list[ast.expr]) -> tuple[str, ...]:
        """Return the text of those expressions that are plain names or attributes, or that read like a lock."""
        texts = ((each, scrub_source(ast.unparse(each))) for each in expressions)
        return tuple(text for each, text in texts if _path(each, self._class) or _LIKE_A_LOCK.search(text))


@lru_cache(maxsize=64)
def _has_lock_calls(tree: ast.Module) -> bool:
    return any(list(_lock_calls(node)) for node in ast.walk(tree) if isinstance(node, ast.stmt))


@lru_cache(maxsize=64)
def _rebound(tree: ast.Module) -> frozenset[str]:
    """Return the attributes and globals that a module's functions reassign, so may no longer name a lock once taken."""
    names: set[str] = set()
    for function in ast.walk(tree):
        if isinstance(function, Function) and function.name not in _CONSTRUCTORS:
            for node in ast.walk(function):
                if isinstance(node, ast.Global | ast.Nonlocal):
                    names.update(node.names)
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
    return frozenset(names)


@lru_cache(maxsize=64)
def _rearranged(tree: ast.Module) -> frozenset[str]:
    """Return the names of the lists and dicts that a module reorders or assigns items in, outside constructors."""
    constructors = (each for each in ast.walk(tree) if isinstance(each, Function) and each.name in _CONSTRUCTORS)
    built = {id(node) for each in constructors for node in ast.walk(each)}
    changed: list[ast.expr] = []
    for node in (each for each in ast.walk(tree) if id(each) not in built):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed.append(node.value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _REARRANGES:
            changed += node.args[:1] if node.func.attr == "shuffle" else [node.func.value]
    return frozenset(dotted(each).rpartition(".")[2] for each in changed)


def _names(expression: ast.expr) -> set[str]:
    nodes = list(ast.walk(expression))
    return {n.id for n in nodes if isinstance(n, ast.Name)} | {n.attr for n in nodes if isinstance(n, ast.Attribute)}


def _header_end(node: ast.With | ast.AsyncWith) -> int:
    return max(node.items[-1].context_expr.end_lineno or node.lineno, node.body[0].lineno - 1)


def _callees(statement: ast.AST) -> list[ast.expr]:
    return [node.func for node in own_nodes(statement) if isinstance(node, ast.Call)]


def _up_to(parent: ast.AST, number: int, loops: dict[str, ast.expr]) -> Iterator[tuple[ast.AST, dict[str, ast.expr]]]:
    """Yield each statement up to line `number`, with a map from its enclosing `for` variables to their iterables."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and node.lineno <= number and not isinstance(node, Function | ast.ClassDef):
            yield node, loops
            loop = node if isinstance(node, ast.For) else None
            looping = {loop.target.id: loop.iter} if loop and isinstance(loop.target, ast.Name) else {}
            yield from _up_to(node, number, loops | looping)


def _lock_calls(statement: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield `acquire` or `release`, with the lock, for each call in a statement that takes or gives back one."""
    for node in own_nodes(statement):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("acquire", "release"):
                yield node.func.attr, node.func.value
            elif node.func.attr == "enter_context" and node.args:
                yield "acquire", node.args[0]


def _path(node: ast.expr, owner: str) -> list[Any] | None:
    """Return `a.b[0]` as the lookup steps `["a", (".", "b"), ("[", 0)]`, or None if evaluating it would run code.

    `owner` is the enclosing class, whose name Python adds to a private attribute's.
    """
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
