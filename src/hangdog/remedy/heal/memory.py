"""Tells whether a dataset may remember anything from one fetch to the next, and finds its random generators.

A survey walks from the dataset through attributes, containers, and the globals and closures that its code names. It
runs none of that code. Two equal fingerprints mean that nothing has changed. What cannot be read, such as an iterator,
a file or any other native object, leaves no fingerprint, which counts as a change. A change alone condemns nothing,
since caches and lazily opened files are changes too: it only calls for the check in `obstacles`.

Holes: of a long container only the length and both ends are read, and of a large array only its identity. The globals
of installed packages are not read, nor those of a module that is imported inside a function.
"""

from __future__ import annotations

import _thread
import functools
import logging
import random
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import torch

from ...probe import stacks
from ...probe.objects import attribute, is_a

MOST_OBJECTS = 5000
LONGEST_READ, ENDS_READ = 64, 4
_VALUES = (type(None), bool, int, float, complex, str, bytes, range)
_CONSTANTS = (
    *(Enum, PurePath, re.Pattern, logging.Logger, random.SystemRandom, _thread.LockType, _thread.RLock),
    *(torch.dtype, torch.device),
)
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_CALLABLE_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__


class DatasetSurvey:
    """Walks all that a dataset can reach, to list its random generators and to fingerprint the rest of its state."""

    def __init__(self, *roots: Any) -> None:
        self.generators: list[Any] = []
        self._seen_values: list[Any] = []
        self._readable = True
        seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
        pending = deque(roots)
        while pending and len(self._seen_values) < MOST_OBJECTS:
            value = pending.popleft()
            if type(value) in _VALUES:
                self._seen_values.append(value if value == value else "nan")
            elif id(value) not in seen:
                seen[id(value)] = value
                self._seen_values.append(id(value))
                pending += self._parts(value)
        self.fingerprint = self._seen_values if self._readable and not pending else None

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, _CONSTANTS) or is_a(value, "numpy", "dtype") or is_a(value, "numpy", "generic"):
            return ()
        if _is_generator(value):
            self.generators.append(value)
            return ()
        if issubclass(kind, torch.Tensor) or is_a(value, "numpy", "ndarray"):
            return _array_parts(value)
        if issubclass(kind, (type, types.ModuleType, types.FunctionType)):
            return _code_parts(value)
        if kind in _CALLABLE_PARTS:
            return [getattr(value, name) for name in _CALLABLE_PARTS[kind]]
        base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        if base:
            return [*self._items(base, value), *_attributes(value)]
        self._readable &= _is_plain(kind)
        return [kind, *_attributes(value)]

    def _items(self, base: Any, container: Any) -> list[Any]:
        length = base.__len__(container)
        view = dict.values(container) if base is dict else container
        forwards = iter(view) if base is dict else base.__iter__(container)
        head = list(islice(forwards, LONGEST_READ))
        if length <= LONGEST_READ or issubclass(type(head[0]), torch.utils.data.Dataset):
            return [length, *head, *forwards]
        backwards = reversed(view) if base in (dict, tuple) else getattr(base, "__reversed__", iter)(container)
        return [length, *head[:ENDS_READ], *islice(backwards, ENDS_READ)]


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), (random.Random, torch.Generator)) or any(
        is_a(value, "numpy.random", name) for name in ("Generator", "RandomState")
    )


def _is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_plain(kind: type) -> bool:
    """Return whether an instance of this class holds nothing but its Python attributes."""
    slots = sum(type(member) is types.MemberDescriptorType for base in kind.__mro__ for member in vars(base).values())
    written_in_python = all(map(_is_written_in_python, kind.__mro__[:-1]))
    return kind is types.SimpleNamespace or (written_in_python and kind.__basicsize__ <= _PLAIN_SIZE + 8 * slots)


def _attributes(value: Any) -> list[Any]:
    try:
        found = list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        found = []
    slotted = (base for base in type(value).__mro__ if "__slots__" in vars(base))
    members = (name for base in slotted for name, m in vars(base).items() if type(m) is types.MemberDescriptorType)
    return found + [attribute(value, name) for name in members]


def _array_parts(array: Any) -> list[Any]:
    """Return an array's size with its contents if small, else a tensor's version counter, to detect later changes. A
    tensor on a GPU is not read, since a forked worker may not touch it."""
    if isinstance(array, torch.Tensor):
        small = array.numel() <= LONGEST_READ and array.is_cpu and array.layout == torch.strided
        return [array.numel(), repr(array.tolist()) if small else 0 if array.is_inference() else array._version]
    return [array.size, array.tobytes() if array.size <= LONGEST_READ else None]


def _code_parts(code: Any) -> Iterable[Any]:
    if isinstance(code, types.ModuleType):
        return ()  # what a function names in it is read with that function
    if isinstance(code, types.FunctionType):
        cells = [cell.cell_contents for cell in code.__closure__ or () if cell != types.CellType()]
        return [code.__defaults__, *cells, *_named(code.__globals__, sorted(set(_names(code.__code__))))]
    if not _is_written_in_python(code) or code.__module__.partition(".")[0] in ("torch", "numpy", "typing", "abc"):
        return ()
    members = [value for name, value in vars(code).items() if not name.startswith(("__", "_abc_")) or callable(value)]
    return [*(member for member in members if type(member) is not types.MemberDescriptorType), *code.__bases__]


def _named(scope: dict[str, Any], names: list[str], depth: int = 3) -> list[Any]:
    """Return the values of these globals in one of the user's modules, and in the user's modules that they name."""
    file = scope.get("__file__", "<main>" if scope.get("__name__") == "__main__" else None)
    if not depth or not isinstance(file, str) or stacks.is_standard(file) or stacks.is_installed(file):
        return []
    found = [scope[name] for name in names if name in scope]
    modules = [each for each in found if isinstance(each, types.ModuleType)]
    return found + [value for module in modules for value in _named(vars(module), names, depth - 1)]


def _names(code: types.CodeType) -> Iterator[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return chain(code.co_names, *inner)
