"""Tells apart the names in a code object, which lists globals, attributes and imports all in one table.

The `dis` module may not be loaded, and the probe's thread must not import. So the few opcodes that matter are learnt
from samples.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


_learnt: dict[str, frozenset[int]] = {}  # when first needed, since a process's first `compile()` is slow


def _opcodes(source: str, less: str) -> frozenset[int]:
    if source not in _learnt:
        codes = [compile(each, "", "exec") for each in (source, less)]
        inner = [next((each for each in code.co_consts if type(each) is type(code)), code) for code in codes]
        _learnt[source] = frozenset(inner[0].co_code[::2]) - frozenset(inner[1].co_code[::2]) - {0}  # 0 is a cache
    return _learnt[source]


_GLOBAL_SHIFT = 1 if sys.version_info >= (3, 11) else 0
_IMPORT_SHIFT = 2 if sys.version_info >= (3, 15) else 0


def _operands(code: CodeType, opcodes: frozenset[int], shift: int) -> set[str]:
    raw, names = code.co_code, code.co_names
    if opcodes.isdisjoint(raw[::2]):
        return set()
    found = [argument >> shift for opcode, argument in zip(raw[::2], raw[1::2]) if opcode in opcodes]
    period = 256 >> shift  # only an argument's lowest byte is read, so a long table gives several candidates
    return {name for index in found for name in names[index::period]}


def globals_read(code: CodeType) -> set[str]:
    """Return the globals and built-ins that the code reads: `eval` for `eval(text)`, but not for `model.eval()`."""
    in_functions, at_the_top = _opcodes("lambda b: a", less="lambda b: b"), _opcodes("b = a", less="b = None")
    return _operands(code, in_functions, _GLOBAL_SHIFT) | _operands(code, at_the_top, 0)


def imports(code: CodeType) -> set[str]:
    """Return the modules that the code's import statements name, without the dots of a relative import."""
    return _operands(code, _opcodes("import a", less="a = 0; b = None"), _IMPORT_SHIFT)
