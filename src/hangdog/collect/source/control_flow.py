"""Answers how control can leave a block or a function early, and which lines always run together."""

import ast
from collections.abc import Iterator

from .syntax import Function, Loop, blocks_of, calls_in, dotted, last_line, own_nodes, statements_in

_ENDS_THE_PROCESS = ("sys.exit", "exit", "quit", "os._exit")


_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def tests_within(statement: ast.stmt) -> list[ast.expr]:
    """Return the conditions inside one statement, such as in `a() if b else c`, that decide whether a call is made."""
    tests: list[ast.expr] = []
    for node in own_nodes(statement):
        if isinstance(node, ast.IfExp) and any(map(_has_call, (node.body, node.orelse))):
            tests.append(node.test)
        elif isinstance(node, ast.BoolOp) and isinstance(statement, ast.Expr) and node is statement.value:
            tests += node.values[:-1]
    return tests


def _has_call(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def exit_word(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Return | ast.Continue | ast.Break | ast.Raise):
        return type(statement).__name__.lower()
    return "exit" if isinstance(statement, ast.Expr) and dotted(statement.value) in _ENDS_THE_PROCESS else ""


def exits_in(block: list[ast.stmt], in_own_loop: bool = False) -> Iterator[ast.stmt]:
    """Yield the statements, such as `return`, `raise` or `break`, that can leave a block early."""
    for statement in block:
        if exit_word(statement) and not (in_own_loop and isinstance(statement, ast.Continue | ast.Break)):
            yield statement
        elif not isinstance(statement, Function | ast.ClassDef):
            for inner in blocks_of(statement):
                yield from exits_in(inner, in_own_loop or isinstance(statement, Loop))


def gives_none(statement: ast.If, function: Function) -> bool:
    """Return whether an `if` makes a function that has a result return without one."""
    last = statement.body[-1]
    if not isinstance(last, ast.Return):
        return False
    if last.value:
        return statement is function.body[-1] and not statement.orelse
    return _has_a_result(function)


def falls_off(statement: ast.stmt, handler: ast.ExceptHandler, function: Function) -> bool:
    """Return whether a handler makes a function that has a result return without one."""
    last = handler.body[-1]
    returns_nothing = last.value is None if isinstance(last, ast.Return) else statement is function.body[-1]
    return returns_nothing and _has_a_result(function)


def _has_a_result(function: Function) -> bool:
    return any(isinstance(each, ast.Return) and each.value for each in statements_in(function.body))


def ends_an_iterator(handler: ast.ExceptHandler) -> bool:
    return handler.type is not None and dotted(handler.type) == "StopIteration"


def draws_an_item(statement: ast.stmt) -> bool:
    handlers = getattr(statement, "handlers", ())
    return any(map(ends_an_iterator, handlers)) or any(dotted(call) == "next" for call in calls_in([statement]))


def may_leave(statement: ast.stmt) -> bool:
    return any(exits_in([statement]))


def run_together(block: list[ast.stmt], backwards: bool = False) -> list[int]:
    """Return the line numbers at the start of a block that run exactly as often as its first statement."""
    lines: list[int] = []
    for statement in block:
        if backwards and (may_leave(statement) or isinstance(statement, Loop)):
            break
        if isinstance(statement, ast.With | ast.Try):
            lines += run_together(statement.body)[: 1 if isinstance(statement, ast.Try) else None]
        elif isinstance(statement, ast.If | ast.For) or any(isinstance(n, _CONDITIONAL) for n in own_nodes(statement)):
            lines += [] if isinstance(statement, ast.While) else [statement.lineno]
        elif not blocks_of(statement):
            lines += range(statement.lineno, last_line(statement) + 1)
        if may_leave(statement) or isinstance(statement, Loop):  # 3.11 may begin to count in the middle of a loop
            break
    return lines
