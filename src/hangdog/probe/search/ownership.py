"""Tells whether code is the job's own, a library's, or part of Python or torch, which the searches do not read."""

from __future__ import annotations

import sys

from .. import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN, LIBRARY, UNREAD = range(3)

# They cannot name the job's objects, and end no process unless the job's code asks them to by name.
_UNREAD_PACKAGES = ("torch", "numpy", "psutil")
_WRITTEN_BY_TORCH = ("/torchinductor_", "/_remote_module_")  # into a temporary folder
_known: dict[str, int] = {}


def of_file(file: str) -> int:
    if file not in _known:
        if stacks.is_installed(file):
            package = file.rpartition("-packages/")[2].partition("/")[0]
            _known[file] = UNREAD if package in _UNREAD_PACKAGES else LIBRARY
        elif stacks.is_standard(file):
            _known[file] = UNREAD
        else:
            _known[file] = LIBRARY if any(mark in file for mark in _WRITTEN_BY_TORCH) else OWN
    return _known[file]


def of_code(code: Any, scope: dict[str, Any]) -> int:
    """Return whether code is the user's, a library's, or Python's or torch's. Generated code counts as its module's."""
    if not code.co_filename.startswith("<") or code.co_filename.startswith("<frozen "):
        return of_file(code.co_filename)
    return of_scope(scope) if "__file__" in scope or scope.get("__name__") == "__main__" else LIBRARY


def of_function(function: Any) -> int:
    return of_code(function.__code__, function.__globals__)


def of_scope(scope: dict[str, Any]) -> int:
    """Return whether the module with these globals is the user's, a library's, or part of Python or torch."""
    package = str(scope.get("__name__")).partition(".")[0]
    file = scope.get("__file__")
    if type(file) is not str or not file.startswith("/"):  # a native submodule goes with its package
        file = scope_of(sys.modules.get(package)).get("__file__")
    if type(file) is str:
        return of_file(file)
    return OWN if scope.get("__spec__") is None or package == "__main__" else UNREAD


def of_class(kind: type) -> int:
    name = vars(kind).get("__module__", "builtins")
    module = sys.modules.get(name) if type(name) is str else sys.modules["builtins"]
    if module is not None:
        return of_scope(scope_of(module))
    # A script that was loaded by its path, or a native class whose module is only a name.
    return OWN if any(type(each) is type(of_class) for each in vars(kind).values()) else UNREAD


def scope_of(owner: Any) -> dict[str, Any]:
    """Return an object's `__dict__` without running a `__getattribute__` of the job's. It is empty if there is none."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def own_modules() -> list[dict[str, Any]]:
    """Return the globals of each imported module that is the user's own code, and not a library's or Python's."""
    scopes = (scope_of(module) for module in list(sys.modules.values()) if issubclass(type(module), type(sys)))
    return [scope for scope in scopes if of_scope(scope) == OWN]
