"""Notes whether each training of this process has run to its end, since only then may its saved states be removed.

Exit status 0 does not show that: a job also exits with 0 at its own time limit, or from a handler for TERM. A framework
knows its last step and tells us. For a hand-written loop we read the source once. The training has run to its end if
the process exits cleanly, and its loops can only stop when they are used up or when the step count reaches a limit.
In any doubt the training counts as unfinished, and its states stay.

Holes: `raise SystemExit` in a source file that is not on the stack of the optimizer's step, and a loop over an iterator
that itself stops at a time limit.
"""

from __future__ import annotations

import ast
import functools
import sys
import sysconfig
import threading
import tokenize
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....probe import page

_NOT_THE_JOBS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[3]), "<frozen")

_loop_lines: dict[str, set[int]] = {}  # by file, the lines of training loops, except those run at a step limit


def note(training: int, is_finished: bool) -> None:
    """Tell the supervisor whether a clean exit of this process would mean that this training has run to its end."""
    if page.notes.get("trainings", {}).get(training) != is_finished:
        page.note(trainings={**page.notes.get("trainings", {}), training: is_finished})


def examine_loops(training: int) -> None:
    """Read the job's loops around the optimizer step that is now running, and note whether they can stop early."""
    note(training, is_finished=False)  # This stands if a source file cannot be read.
    found = [_examine(file, line) for file, line in _job_frames()]
    if threading.current_thread() is threading.main_thread():  # Another can die or be cut short in a clean exit.
        note(training, any(has_loop for has_loop, _ in found) and not any(may_stop for _, may_stop in found))


def is_inside_loop() -> bool:
    """Return whether this thread is running code that was called from within a training loop."""
    return any(line in _loop_lines.get(file, ()) for file, line in _job_frames())


def _job_frames() -> Iterator[tuple[str, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_JOBS) and "-packages/" not in file:
            yield file, line


@functools.cache
def _examine(file: str, line: int) -> tuple[bool, bool]:
    """Return whether this line of source is inside a loop, and whether that file could end the training early."""
    try:
        with tokenize.open(file) as source:
            tree = ast.parse(source.read())
    except (OSError, SyntaxError):
        return False, True
    around: list[Any] = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and line in _lines_of(node)]
    loops = [node for node in around if isinstance(node, (ast.For, ast.While))]
    counters = _step_counters(tree)
    limits = [node for node in ast.walk(tree) if isinstance(node, ast.If) and _is_limit(node.test, counters)]
    at_limit = {number for node in limits for each in node.body for number in _lines_of(each)}
    _loop_lines.setdefault(file, set()).update(*(set(_lines_of(loop)) - at_limit for loop in loops))
    handlers = [handler for node in around if isinstance(node, ast.Try) for handler in node.handlers]
    callable_code = [*loops, *(node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda)))]
    return bool(loops), (
        any(_may_stop_early(loop, counters) for loop in loops)
        or any(not isinstance(handler.body[-1], ast.Raise) for handler in handlers)
        or any(_exits_unobserved(inner) for node in callable_code for inner in ast.walk(node))
    )


def _lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _step_counters(tree: ast.AST) -> set[str]:
    """Return the variables to which the result of `hangdog.resume()` is assigned, as source text."""
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    resumes = (node for node in assignments if ast.unparse(node.value).startswith(("hangdog.resume(", "resume(")))
    return {ast.unparse(target) for node in resumes for target in node.targets}


def _may_stop_early(node: ast.AST, counters: set[str]) -> bool:
    if isinstance(node, (ast.Break, ast.Return)):
        return True
    if isinstance(node, ast.While) and not (isinstance(node.test, ast.Constant) or _is_limit(node.test, counters)):
        return True
    if isinstance(node, ast.If) and _is_limit(node.test, counters):
        return any(_may_stop_early(each, counters) for each in node.body + node.orelse if not _is_jump(each))
    return any(_may_stop_early(each, counters) for each in ast.iter_child_nodes(node))


def _is_jump(node: ast.AST) -> bool:
    return isinstance(node, (ast.Break, ast.Return))


def _is_limit(test: ast.AST, counters: set[str]) -> bool:
    """Return whether a condition only compares the step count with a fixed value, as `step >= args.steps` does."""
    if not isinstance(test, ast.Compare) or ast.unparse(test.left) not in counters:
        return False
    parts = [node for limit in test.comparators for node in ast.walk(limit)]
    return not any(isinstance(node, ast.Call) or ast.unparse(node) in counters for node in parts)


def _exits_unobserved(node: ast.AST) -> bool:
    """Return whether this node ends the process in a way that no hook sees. `sys.exit` has a hook."""
    if isinstance(node, ast.Raise):
        return node.exc is not None and ast.unparse(node.exc).startswith("SystemExit")
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("exit", "quit")
