"""Finds the conditions that the source shows to differ between ranks.

`Dependence` says what a condition may read, which serves to rank suspects after a hang. A notice needs more: each step
from the condition back to the clock, the files, the loss or the batch must be in sight, and involve no other rank.
"""

import ast
import re

from ..collect.source.dependence import Scope
from ..collect.source.syntax import calls_in, dotted, last_name, statements_in
from ..model.branches import Input
from .job_source import SourceFile

DEEPEST = 8

MAY_COMMUNICATE = re.compile(r"(?i)reduce|gather|broadcast|barrier|sync|agree|all_to_all|wait_for_every|trigger")
_READS_VALUES = {"isnan", "isinf", "isfinite", "any", "all", "sum", "count_nonzero"}
_KEEPS_VALUES = {"item", "mean", "abs", "float", "int", "bool", "long", "detach", "cpu", "cuda", "to", "total_seconds"}
_ON_A_SCHEDULE = re.compile(r".* % .*|[\w.]*(step|iter|epoch|idx)\w* [<>]=? .*")


def is_scheduled(test: ast.expr) -> bool:
    """Return whether a condition only counts steps, and so will be true some time."""
    return isinstance(test, ast.Compare) and _ON_A_SCHEDULE.fullmatch(ast.unparse(test)) is not None


def local_input(file: SourceFile, test: ast.expr, scope: Scope) -> Input | None:
    """Return the value of a rank's own on which a condition surely depends, or None."""
    return _Trace(file).of(test, scope, DEEPEST, reads_values=False)


class _Trace:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._dependence = file, file.dependence

    def of(self, node: ast.expr, scope: Scope, depth: int, reads_values: bool) -> Input | None:
        """Trace one expression. `reads_values`: its elements count, and not only its size, which ranks may share."""
        if not depth:
            return None
        if isinstance(node, ast.Name | ast.Attribute):
            return self._of_name(node, scope, depth, reads_values)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return self.of(node.left, scope, depth, True) if self._is_batch(node.left, scope) else None
        if isinstance(node, ast.Call):
            if last_name(node) not in _READS_VALUES | _KEEPS_VALUES:
                return self._of_call(node, scope, depth)
            parts = [node.func.value, *node.args] if isinstance(node.func, ast.Attribute) else node.args
            reads_values |= last_name(node) in _READS_VALUES
        elif isinstance(node, ast.Subscript):
            parts = [node.value]
        elif isinstance(node, ast.BoolOp | ast.Compare | ast.BinOp | ast.UnaryOp):
            parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        else:
            return None
        if isinstance(node, ast.Compare) and any(self._may_be_infinite(each, scope) for each in parts):
            return None
        inputs = [self.of(each, scope, depth, reads_values) for each in parts]
        is_and = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
        if is_and and not all(found or is_scheduled(part) for found, part in zip(inputs, parts, strict=True)):
            return None  # A setting may switch it off.
        return next(filter(None, inputs), None)

    def _of_call(self, call: ast.Call, scope: Scope, depth: int) -> Input | None:
        name = dotted(call)
        functions = self._dependence.functions.get(last_name(call), [])
        if len(functions) == 1 and name in (last_name(call), f"self.{last_name(call)}"):
            body = list(statements_in(functions[0].body))
            results = [each.value for each in body if isinstance(each, ast.Return)]
            if len(results) != 1 or any(MAY_COMMUNICATE.search(dotted(each)) for each in calls_in(body)):
                return None
            return self.of(results[0], functions[0], depth - 1, False) if results[0] else None
        found = self._dependence.read([call], scope).inputs[0]
        return found if found.basis in ("clock", "files") and found.name == f"{name}()" else None

    def _of_name(self, node: ast.Name | ast.Attribute, scope: Scope, depth: int, reads_values: bool) -> Input | None:
        name = dotted(node)
        if name.count(".") > 1 or ("." in name and not name.startswith("self.")):
            return None
        statements = list(statements_in(self._dependence.body_of(scope)))
        earlier = [each for each in statements if each.lineno < node.lineno]
        if any(_may_share(each, name) for each in earlier):
            return None
        if any(self._is_backward_of(each, name) for each in statements if each.lineno >= node.lineno):
            return Input("data", name)
        if self._is_batch(node, scope):
            return Input("data", name) if reads_values else None
        definitions = self._dependence.definitions(name, scope)
        values = [each for each in definitions if each.value and not isinstance(each.value, ast.Constant)]
        inputs = [
            self.of(each.value, each.scope, depth - 1, reads_values) if isinstance(each.value, ast.expr) else None
            for each in values
        ]
        # A time that was kept may be read after the ranks have agreed on it, or only to see if it is set.
        is_kept = isinstance(node, ast.Attribute) and not reads_values
        return inputs[0] if inputs and all(inputs) and not is_kept else None

    def _may_be_infinite(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether a limit is infinite unless a setting gives one, as in `limit = args.limit or math.inf`."""
        values = (each.value for each in self._dependence.definitions(dotted(node), scope))
        return any(isinstance(each, ast.expr) and re.search(r"\binf\b", ast.unparse(each)) for each in values)

    def _is_backward_of(self, statement: ast.stmt, name: str) -> bool:
        """Return whether a statement starts the backward pass from a variable, which is then a rank's own loss."""
        if isinstance(statement, ast.Return):
            return statement.lineno in self._file.backward and dotted(statement.value or statement) == name
        calls = (each for each in calls_in([statement]) if last_name(each).endswith("backward"))
        return statement.lineno in self._file.backward and any(_mentions(each, name) for each in calls)

    def _is_batch(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether a name is a variable of a loop that trains on a loader."""
        for each in statements_in(self._dependence.body_of(scope)):
            if isinstance(each, ast.For) and each.lineno < node.lineno <= (each.end_lineno or 0):
                target = (
                    getattr(each.target, "elts", [each.target])[-1] if dotted(each.iter) == "enumerate" else each.target
                )
                if _mentions(target, dotted(node)) and any(map(self._file.trains_at, statements_in(each.body))):
                    return self._dependence.read([each.iter], scope).inputs[0].basis == "data"
        return False


def _mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(each, ast.Name | ast.Attribute) and dotted(each) == name for each in ast.walk(node))


def _may_share(statement: ast.stmt, name: str) -> bool:
    """Return whether a statement may make a variable the same on all ranks."""
    calls = [each for each in calls_in([statement]) if MAY_COMMUNICATE.search(dotted(each))]
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        # A function whose result is dropped may change its argument.
        is_output = re.search(r"print|log|info|debug|warn|append|update|add_|write", dotted(call))
        calls += [] if is_output else [call]
    is_set = isinstance(statement, ast.Assign) and any(_mentions(each, name) for each in statement.targets)
    return any(is_set or _mentions(each, name) for each in calls)
