"""The statements at which a fault can be planted, and how likely the job is to fail if some are left out."""

import ast
from dataclasses import dataclass

from .traces import Site, Trace

# What leaving out a statement weighs, by the kind of call that ran beneath it.
WEIGHTS = {"collective": 1.0, "handover": 1.0, "step": 0.05, "loader": 0.05}
PLAIN = 0.02
# A name left unbound, or a result not returned, mostly fails at once, and a linter would have found it.
LOSES_A_VALUE = 0.1


@dataclass(frozen=True)
class Place:
    statement: ast.stmt
    block: list[ast.stmt]
    function: ast.FunctionDef
    loop: ast.For | ast.While | None
    site: Site
    trace: Trace

    def weight(self, first, last):
        """The weight of a fault that leaves out these lines."""
        kinds = {kind for line in range(first, last + 1) for kind in self.trace.beneath.get(line, ())}
        return max([PLAIN, *(WEIGHTS[kind] for kind in kinds)])

    def weight_of_skipping(self, statements):
        sites = [self.trace.sites[each.lineno] for each in statements if each.lineno in self.trace.sites]
        lost = 1 if any(map(returns_a_value, statements)) else max((each.binds for each in sites), default=0)
        return self.weight(statements[0].lineno, statements[-1].end_lineno) * (1 - lost * (1 - LOSES_A_VALUE))

    @property
    def weight_of_returning(self):
        weight = self.weight((self.loop or self.statement).lineno, self.function.end_lineno)
        return weight * (LOSES_A_VALUE if returns_a_value(self.function) or self.function.name == "__init__" else 1)


def returns_a_value(node):
    return any(isinstance(each, ast.Return) and each.value for each in ast.walk(node))


def blocks(node, loop=None):
    """Each block of statements in a function, with the innermost loop around it."""
    for field in ("body", "orelse", "finalbody"):
        inner = node if field == "body" and isinstance(node, ast.For | ast.While) else loop
        if block := getattr(node, field, None):
            yield block, inner
            for statement in block:
                yield from blocks(statement, inner)
    for handler in getattr(node, "handlers", ()):
        yield from blocks(handler, loop)


def places(source, trace):
    """Every statement of a function that ran, and before which a line can go."""
    lines = source.splitlines()
    return [
        Place(statement, block, function, loop, trace.sites[statement.lineno], trace)
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef)
        for block, loop in blocks(function)
        for statement in block
        if statement.lineno in trace.sites and can_go_before(statement, lines[statement.lineno - 1])
    ]


def can_go_before(statement, text):
    starts_its_line = not text[: statement.col_offset].strip() and not text.lstrip().startswith("elif ")
    return starts_its_line and not getattr(statement, "decorator_list", None)
