"""Tells whether this program can start DataLoader workers that do not inherit its memory."""

from __future__ import annotations

import ast
import linecache
import sys

from ...probe import look, stacks

# Not spawn: its parent blocks for ever if the child dies before it has read a large dataset.
METHOD = "forkserver"

_GUARDS = {ast.dump(ast.parse(test).body[0]) for test in ("__name__ == '__main__'", "'__main__' == __name__")}


def reruns_the_job() -> bool:
    """Return whether a worker that imports the main script would start training too, for want of a `__main__` guard."""
    scope = vars(sys.modules["__main__"])
    innermost = look.frames().get(look.main_ident) or sys._getframe()
    frames = [f for f in stacks.walk(innermost) if f.f_globals is scope and f.f_code.co_name == "<module>"]
    if not frames:
        return True
    script = ast.parse("".join(linecache.getlines(frames[-1].f_code.co_filename)))
    return not any(
        isinstance(statement, ast.If)
        and ast.dump(ast.Expr(statement.test)) in _GUARDS
        and statement.lineno <= frames[-1].f_lineno <= (statement.end_lineno or 0)
        for statement in script.body
    )
