"""Reads from the source what a loop with no fixed end waits for, or goes over again and again."""

import ast
import re

from ...model.base import Repetition
from ..secrets import scrub_source
from .syntax import calls_in, last_name, own_nodes, statements_in

LONGEST_SUBJECT = 60

_ENDLESS = ("cycle", "count")
_YIELDS = (ast.Yield, ast.YieldFrom)
_TESTS_A_FILE = ("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "glob", "listdir")
_TESTS_A_WORKER = ("is_alive", "done", "ready", "poll", "running")
_CREATES_ALONE = re.compile(r"O_EXCL|FileExistsError|EEXIST|exist_ok=False")
_LIKE_A_LOCK = re.compile(r"(?i)(?<![bc])lock|\.lck|mutex|\.pid\b")


def is_open_ended(loop: ast.For | ast.While) -> bool:
    """Return whether a loop is a `while`, or goes over an iterator that has no end."""
    return isinstance(loop, ast.While) or (isinstance(loop.iter, ast.Call) and last_name(loop.iter) in _ENDLESS)


def repetition(loop: ast.For | ast.While) -> Repetition | None:
    """Return what a loop does in each turn, if it restarts an iterable or polls a file, a worker or a collective."""
    if (iterable := restarted(loop)) is not None:
        return Repetition("restarts", _text(iterable))
    calls = list(calls_in(statements_in([loop])))
    if not any(last_name(each) == "sleep" for each in calls) and len(loop.body) > 1:
        return None
    if _CREATES_ALONE.search(ast.unparse(loop)):
        return Repetition("lock file")
    if test := next((each for each in calls if last_name(each) in _TESTS_A_FILE), None):
        head = loop.test if isinstance(loop, ast.While) else loop.iter
        awaits_its_end = test in ast.walk(head) and not isinstance(head, ast.UnaryOp)
        return Repetition("lock file" if awaits_its_end and _LIKE_A_LOCK.search(_text(test)) else "file", _text(test))
    if test := next((each for each in calls if last_name(each) == "is_completed"), None):
        return Repetition("collective", _text(test))
    test = next((each for each in calls if last_name(each) in _TESTS_A_WORKER), None)
    return Repetition("worker", _text(test)) if test else None


def restarted(loop: ast.For | ast.While) -> ast.expr | None:
    """Return the iterable whose items a loop yields or takes, and which it begins anew in each turn."""
    for statement in statements_in(loop.body):
        if isinstance(statement, ast.For) and any(isinstance(each, _YIELDS) for each in ast.walk(statement)):
            return statement.iter
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.YieldFrom):
            return statement.value.value
        if isinstance(statement, ast.Try):
            handlers = (each for each in statement.handlers if each.type and last_name(each.type) == "StopIteration")
            calls = (node for each in handlers for inner in each.body for node in own_nodes(inner))
            if anew := next((each for each in calls if isinstance(each, ast.Call) and last_name(each) == "iter"), None):
                return next(iter(anew.args), None)
    cycled = loop.iter.args if isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) else []
    yields = any(isinstance(each, _YIELDS) for each in ast.walk(loop))
    return cycled[0] if cycled and yields and not isinstance(cycled[0], ast.Constant) else None


def _text(node: ast.expr) -> str:
    text = scrub_source(ast.unparse(node))
    return text if len(text) <= LONGEST_SUBJECT else f"{text[:LONGEST_SUBJECT]}..."
