"""Whose code a file or a class is, as far as the searches need to know."""

from __future__ import annotations

import sys

from . import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN, LIBRARY, UNREAD = range(3)

# They cannot name the job's objects, and end no process unless the job's code asks them to by name.
_UNREAD_PACKAGES = ("torch", "numpy", "psutil")
_known: dict[str, int] = {}


def of_file(file: str) -> int:
    if file not in _known:
        if stacks.is_installed(file):
            package = file.rpartition("-packages/")[2].partition("/")[0]
            _known[file] = UNREAD if package in _UNREAD_PACKAGES else LIBRARY
        else:
            _known[file] = UNREAD if stacks.is_standard(file) else OWN
    return _known[file]


def of_scope(scope: dict[str, Any]) -> int:
    """Of a module, by its globals. One without a file is built in, unless it is a notebook's or was made by hand."""
    file = scope.get("__file__")
    if type(file) is str:
        return of_file(file)
    return OWN if scope.get("__spec__") is None or scope.get("__name__") == "__main__" else UNREAD


def of_class(kind: type) -> int:
    name = vars(kind).get("__module__", "builtins")
    module = sys.modules.get(name) if type(name) is str else sys.modules["builtins"]
    if module is not None:
        return of_scope(scope_of(module))
    # A script that was loaded by its path, or a native class whose module is only a name.
    return OWN if any(type(each) is type(of_class) for each in vars(kind).values()) else UNREAD


def scope_of(owner: Any) -> dict[str, Any]:
    """Its `__dict__`, past any `__getattribute__` of the job's. Empty where it has none."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def module_scopes() -> list[dict[str, Any]]:
    return [scope_of(module) for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
