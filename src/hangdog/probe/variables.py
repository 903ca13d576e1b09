"""Reads the variables of another thread's frame without changing them.

Before Python 3.13, reading `frame.f_locals` writes: it refills the dictionary that `locals()` gave to the job, and
that a debugger or a profile hook writes back into the frame. Nothing tells beforehand whether either is the case. So
there the frame's own slots are read, through `_ctypes`. Their layout is fixed in those releases, and is checked on a
sample first. Each read is one native call, so the frame cannot move or drop the value in the middle of it.

The holes: a Python that was built without `_ctypes` gives no variables, and neither does a class body.
"""

from __future__ import annotations

import _imp
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

_OPTIMIZED = 1  # CO_OPTIMIZED: the code of a function, whose variables are in slots
_WORD = tuple.__itemsize__
_DATA_POINTER = object.__basicsize__ + _WORD  # from 3.11, where a frame object points to its data
_FIRST_SLOT = 9  # in words, from the start of that data

_slots_of: Callable[[FrameType], tuple[Any, int]] | None = None


def of_frame(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the variables of a function's frame. A module's are its globals, and are not repeated here."""
    global _slots_of
    if not frame.f_code.co_flags & _OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    _slots_of = _slots_of or _checked_reader()
    return _read(frame, *_slots_of(frame))


def _read(frame: FrameType, slots: Any, first: int) -> dict[str, Any]:
    code, found = frame.f_code, {}
    cells = code.co_cellvars + code.co_freevars
    for index, name in enumerate(_slot_names(code), first):
        try:
            value = slots[index]
            found[name] = value.cell_contents if name in cells and type(value).__name__ == "cell" else value
        except ValueError:  # the variable is not bound
            pass
    return found


def _slot_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of a function's variables in the order in which its frame stores them, cells included."""
    cells = (name for name in code.co_cellvars if sys.version_info < (3, 11) or name not in code.co_varnames)
    return (*code.co_varnames, *cells, *code.co_freevars)


def _checked_reader() -> Callable[[FrameType], tuple[Any, int]]:
    """Return a function that locates a frame's variables in memory. Raise if this Python's frame layout is unknown."""
    ctypes = _load_ctypes()
    word: Any = type("word", (ctypes._SimpleCData,), {"_type_": "P"})
    reference: Any = type("reference", (ctypes._SimpleCData,), {"_type_": "O"})
    pointer: Any = type("pointer", (ctypes._Pointer,), {"_type_": reference})
    marker = object()
    sample = (lambda _: sys._getframe())(marker)
    inline = type(sample).__basicsize__ - _WORD  # before 3.11, where a frame object has its first slot

    def slots_of(frame: FrameType) -> tuple[Any, int]:
        if sys.version_info >= (3, 11):  # the pointer is followed anew at each read, since the data moves at a return
            return pointer.from_address(id(frame) + _DATA_POINTER), _FIRST_SLOT
        return pointer(reference.from_address(id(frame) + inline)), 0

    first = id(sample) + inline
    if sys.version_info >= (3, 11):
        first = (word.from_address(id(sample) + _DATA_POINTER).value or 0) + _FIRST_SLOT * _WORD
    is_as_expected = 0 < first - id(sample) < sample.__sizeof__() and word.from_address(first).value == id(marker)
    del sample  # it points back to this frame, and the cycle would keep our callers' variables alive
    if not is_as_expected:
        raise NotImplementedError("this Python's frames have a layout that is not known")
    return slots_of


def _load_ctypes() -> Any:
    """Return `_ctypes` without an import, which would take the job's import locks and run its finders."""
    if hasattr(loaded := sys.modules.get("_ctypes"), "_Pointer"):
        return loaded
    spec = sys.modules["_frozen_importlib"].ModuleSpec("_ctypes", None)
    if _imp.is_builtin("_ctypes"):
        module = _imp.create_builtin(spec)
    else:
        files = (os.path.join(folder, "_ctypes" + _imp.extension_suffixes()[0]) for folder in _NATIVE_FOLDERS)
        spec.origin = next(filter(os.path.exists, files))
        module = _imp.create_dynamic(spec)
    _imp.exec_dynamic(module)
    if loaded is None and sys.modules.get("_ctypes") is module:
        del sys.modules["_ctypes"]
    return module


_NATIVE_FOLDERS = [folder for folder in sys.path if folder.endswith("lib-dynload")]
