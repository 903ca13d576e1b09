"""Finds which waits the job's callbacks could end, wherever they are kept.

No search from a thread leads to a function that native code or a library's registry holds. Its reference count shows
it all the same: it is higher than the function's definition accounts for. Only the job's own namespaces are read.

The hole: an object that native code holds, and whose methods it looks up by name.
"""

from __future__ import annotations

import sys

from . import ownership, reach
from .ownership import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from ..subjects import Frames

_Function: Any = type(lambda: None)


def search(frames: Frames, scopes: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the wait-ending methods, such as `put`, that are called by callbacks defined in these module globals.

    `frames` are those of all threads. What is running there is judged with its thread, and not here.
    """
    functions, references = _functions(frames, scopes)
    counts = zip(functions, _reference_counts(functions))
    held = {id(each.__code__) for each, count in counts if count > references[id(each)] or each.__name__ == "__del__"}
    # A lambda or a generator that no variable names shows only in the count of its code.
    codes, references = _code_objects(frames, functions)
    held.update(id(code) for code, count in zip(codes, _reference_counts(codes)) if count > references[id(code)])
    held.difference_update(id(frame.f_code) for frame, _ in frames)
    calls = {name for code in codes if id(code) in held for name in reach.releasing_calls(code)}
    return {"complete": True, "calls": list(calls), "handles": []}


def _functions(frames: Frames, scopes: list[dict[str, Any]]) -> tuple[list[Any], dict[int, int]]:
    """Return the user's functions in these globals, classes and frames, and the references seen to each, by id."""
    values = [value for scope in scopes for value in list(scope.values())]
    named = [value for _, variables in frames for value in variables.values()]
    classes = {id(each): each for each in (*values, *named) if issubclass(type(each), type)}
    values += [
        value for cls in classes.values() if ownership.of_class(cls) == OWN for value in list(vars(cls).values())
    ]
    functions: dict[int, Any] = {}
    references: dict[int, int] = {}
    for value in (*values, *named, *named):  # a variable is in its frame, and in our copy of that
        if type(value) is _Function and ownership.of_function(value) == OWN:
            functions[id(value)] = value
            references[id(value)] = references.get(id(value), 0) + 1
    return list(functions.values()), references


def _code_objects(frames: Frames, functions: list[Any]) -> tuple[list[CodeType], dict[int, int]]:
    """Return the job's code objects, and how often each is held by those functions or by the code around it."""
    running = (frame.f_code for frame, _ in frames if ownership.of_code(frame.f_code, frame.f_globals) == OWN)
    codes = {id(code): code for code in running}
    references = dict.fromkeys(codes, 0)
    pending = [each.__code__ for each in functions] + [inner for code in codes.values() for inner in _inside(code)]
    for code in pending:
        references[id(code)] = references.get(id(code), 0) + 1
        if id(code) not in codes:
            codes[id(code)] = code
            pending += _inside(code)
    return list(codes.values()), references


def _inside(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if type(each) is type(code)]


def _reference_counts(objects: list[Any]) -> list[int]:
    """Return the reference count of each object, less those of this list and of the counting itself."""
    counts = list(map(sys.getrefcount, objects))
    (ours,) = map(sys.getrefcount, [[]])
    return [count - ours for count in counts]
