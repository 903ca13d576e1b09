"""Recognises the values of libraries that may hold a loop's progress and cannot be saved, such as a table of results.

A capture has a *stamp* of each, so that a resume can tell which of them had changed.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from ....probe.objects import is_a
from . import large_values

SAMPLED = 64


def _of_buffer(value: Any) -> Any:
    return len(value), zlib.crc32(value[:: len(value) // SAMPLED + 1])


def _of_table(table: Any) -> Any:
    blocks = (block.values for block in table._mgr.blocks)
    numeric = (each for each in blocks if is_a(each, "numpy", "ndarray") and not each.dtype.hasobject)
    return table.shape, list(map(large_values.stamp_of, numeric))


# By a class's package and name.
_STAMPS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("builtins", "bytearray"): _of_buffer,
    ("builtins", "frozenset"): len,
    ("array", "array"): _of_buffer,
    ("decimal", "Decimal"): str,
    ("fractions", "Fraction"): str,
    ("pandas", "DataFrame"): _of_table,
    ("pandas", "Series"): _of_table,
    ("datasets", "Dataset"): len,
}


def _name_of(kind: type) -> tuple[str, str]:
    return str(kind.__module__).partition(".")[0], kind.__name__


def is_sealed(kind: type) -> bool:
    return _name_of(kind) in _STAMPS


def stamp_of(value: Any) -> Any:
    """Return the size of a value and a checksum of a few of its numbers."""
    return _STAMPS[_name_of(type(value))](value)
