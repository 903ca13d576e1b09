"""Finds the job's objects by name and tells their kind, without running any of the job's code."""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

BuiltinFunction: Any = type(len)
_Slot: Any = type(vars(type(lambda: None))["__globals__"])
LOCKS = (_thread.LockType, _thread.RLock)


def is_a(value: object, module: str, name: str) -> bool:
    """Return whether `value` is an instance of the named class, without importing or running any of the job's code."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(kind, type) and type.__subclasscheck__(kind, type(value)):
        return True
    # `multiprocess` is a copy of `multiprocessing` that pickles more, and `datasets` runs on it.
    return "multiprocessing" in module and is_a(value, module.replace("multiprocessing", "multiprocess"), name)


def attribute(owner: Any, name: str) -> Any:
    """Return the stored value of an attribute; None where reading it would take a property or `__getattr__`."""
    classes = owner.__mro__ if issubclass(type(owner), type) else type(owner).__mro__
    inherited: Any = next((vars(cls)[name] for cls in classes if name in vars(cls)), None)
    try:
        if type(inherited) is _Slot:
            return inherited.__get__(owner)
        return object.__getattribute__(owner, "__dict__").get(name, inherited)
    except (AttributeError, TypeError):
        return inherited


def resolve(path: Sequence[Any], frame: FrameType, variables: dict[str, Any]) -> Any:
    """Return the value of a parsed expression such as `self.locks[key]` in a frame, running none of the job's code."""

    def lookup(name: str) -> Any:
        return variables[name] if name in variables else frame.f_globals.get(name)

    value = lookup(path[0])
    for step, operand in path[1:]:
        if step == ".":
            value = attribute(value, operand)
            continue
        key = operand if step == "[" else lookup(operand)
        if type(key) in (int, str) and issubclass(type(value), dict):
            value = dict.get(value, key)
        elif type(key) is int and type(value) in (list, tuple) and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value


def bare_lock(value: Any) -> Any:
    """Return the native lock inside a Condition or a multiprocessing lock; None for anything else."""
    for _ in range(3):
        if issubclass(type(value), LOCKS) or is_a(value, "_multiprocessing", "SemLock"):
            return value
        if is_a(value, "multiprocessing.synchronize", "SemLock"):
            # A semaphore has no owner: any process may raise it, not only the one in the `with` block.
            value = None if is_a(value, "multiprocessing.synchronize", "Semaphore") else attribute(value, "_semlock")
        elif is_a(value, "threading", "Condition") or is_a(value, "multiprocessing.synchronize", "Condition"):
            value = attribute(value, "_lock")
    return None


def descriptor(value: Any) -> int | None:
    """Return the descriptor behind a file, a socket or a multiprocessing connection."""
    try:
        for module, name in (("_io", "FileIO"), ("_socket", "socket")):
            if is_a(value, module, name):
                return int(getattr(sys.modules[module], name).fileno(value))
    except ValueError:  # closed
        return None
    handle = attribute(value, "_handle") if is_a(value, "multiprocessing.connection", "Connection") else None
    return handle if type(handle) is int else None
