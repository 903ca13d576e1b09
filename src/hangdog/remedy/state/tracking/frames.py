"""Finds the job's own frames and the loops that are under way in them, and sets their variables."""

from __future__ import annotations

import _ctypes
import ast
import ctypes
import functools
import multiprocessing.process
import os
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from ....probe import hooks, variables
from . import source
from .bytecode import flow_of

WORD = ctypes.sizeof(ctypes.c_void_p)
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_FORKING = multiprocessing.process.BaseProcess.run.__code__.co_filename
_OURS = ("hangdog", "_hangdog")
_PART_OF_UPDATE = {"step", "zero_grad", "update", "unscale_", "clip_grad_norm_", "clip_grad_value_", "parameters"}
_TAGS = 3  # From Python 3.14, the low bits of a reference in a frame are flags.
_T = TypeVar("_T")

packages: set[str] = set()  # the folders of installed packages that are the job's own code
_libraries: set[str] = set()  # the folders of frameworks, which may be checkouts of their source


class Loop(NamedTuple):
    """Describes one `for` or `while` statement of the job."""

    label: str  # names it within its function, also after an edit has moved its lines
    lines: range
    head: int  # the first instruction of its body
    header: int | None  # its FOR_ITER instruction
    targets: frozenset[str]
    assigned: frozenset[str]
    counted_first: frozenset[str]  # incremented before any inner loop, as in `while True: epoch += 1`
    only_updates: bool  # as in `for optimizer in optimizers: optimizer.step()`

    @property
    def statement(self) -> str:
        return self.label.partition("#")[0]


class CodePosition(NamedTuple):
    """Says where in its function a frame stands."""

    function: str
    index: int  # type: ignore[assignment]  # of the instruction
    loops: tuple[tuple[Loop, int | None], ...]  # the outermost first, each with its iterator's place on the stack
    dead: frozenset[str]  # variables whose value is never read again


_sites: dict[tuple[int, int], tuple[CodeType, CodePosition | None]] = {}
_others: set[str] = set()  # files that are known not to be the job's


def by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class. To mypy, a class is not hashable."""
    return functools.cache(function)


def is_jobs(file: str) -> bool:
    """Return whether a source file is the job's own, and not Python's or a library's."""
    if "-packages/" in file:
        return file.startswith(tuple(packages))
    return not file.startswith((*_PYTHONS_OWN, *_libraries))


def note_library(package: Any) -> None:
    """Count a package as a library's code, wherever it is installed."""
    _libraries.add(os.path.dirname(package.__file__) + os.sep)


def is_jobs_module(names: dict[str, Any]) -> bool:
    """Return whether the module that has these globals is the job's own."""
    name, file = str(names.get("__name__")), names.get("__file__")
    return name == "__main__" or (isinstance(file, str) and is_jobs(file) and name.partition(".")[0] not in _OURS)


@by_class
def is_jobs_class(kind: type) -> bool:
    return is_jobs_module(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def adopt_caller() -> None:
    """Count the package that has called `hangdog.resume()` as the job's own, even if it is installed."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS:
        frame = frame.f_back
    root, installed, rest = frame.f_code.co_filename.rpartition("-packages/")
    folder = root + installed + "".join(rest.partition("/")[:2])
    if installed and folder not in packages:
        packages.add(folder)
        _others.clear()
        _sites.clear()


def of_job() -> list[tuple[FrameType, CodePosition]]:
    """Return the frames of this thread that run the job's own code, the outermost first."""
    found, frame = [], sys._getframe().f_back
    while frame:
        if (file := frame.f_code.co_filename) not in _others and (site := site_of(frame)):
            found.append((frame, site))
        elif file == _FORKING:  # What lies beyond is the stack of the process that forked this one.
            break
        frame = frame.f_back
    return found[::-1]


def key_of(stack: list[tuple[FrameType, CodePosition]]) -> tuple[int, ...]:
    """Return a key that is equal for stacks whose frames stand at the same instructions."""
    return tuple([id(site) for _, site in stack])


def site_of(frame: FrameType) -> CodePosition | None:
    """Return where a frame stands, or None if its code is not the job's."""
    code, key = frame.f_code, (id(frame.f_code), frame.f_lasti)
    if key not in _sites:
        is_own = is_jobs(code.co_filename) and str(frame.f_globals.get("__name__")).partition(".")[0] not in _OURS
        _sites[key] = code, _site_at(code, frame.f_lasti) if is_own else None
        _others.update(() if is_own else [code.co_filename])
    return _sites[key][1]


def _site_at(code: CodeType, offset: int) -> CodePosition:
    flow = flow_of(code)
    index = flow.index_at(offset)
    places = dict(flow.iterators.get(index, ()))
    loops = tuple(
        (loop, places.get(loop.header or -1))
        for loop in loops_of(code)
        if (flow.lines[index] in loop.lines if loop.header is None else loop.header in places)
    )
    return CodePosition(function_of(code), index, loops, flow.dead_at(index).difference(code.co_cellvars))


def function_of(code: CodeType) -> str:
    return f"{os.path.basename(code.co_filename)}:{code.co_name}"


def source_of(code: CodeType) -> source.FunctionSource | None:
    found: source.FunctionSource | None = hooks.attempt(source.read, code.co_filename)
    return found


@functools.cache
def loops_of(code: CodeType) -> list[Loop]:
    """Return the loops of a function, as far as its source can be read and still matches its code."""
    flow, text, found = flow_of(code), source_of(code), list[Loop]()
    for node in text.loops_of(code.co_name, code.co_firstlineno) if text else ():
        body = range(max(node.body[0].lineno, node.lineno + 1), node.body[-1].end_lineno + 1)
        head = next((index for index, line in enumerate(flow.lines) if line in body), None)
        under_way = [index for index, _ in flow.iterators.get(head or -1, ()) if flow.lines[index] >= node.lineno]
        if head is not None and (under_way or isinstance(node, ast.While)):
            found.append(_loop_of(node, flow.index_at(flow.instructions[head].offset), under_way, found))
    return found


def _loop_of(node: Any, head: int, under_way: list[int], earlier: list[Loop]) -> Loop:
    is_for = isinstance(node, ast.For)
    text = f"for {ast.unparse(node.target).strip('()')}" if is_for else "while"
    twins = [each for each in earlier if each.statement == text]
    inner = next((n for n, each in enumerate(node.body) if isinstance(each, (ast.For, ast.While))), None)
    calls = [each for line in node.body for each in ast.walk(line) if isinstance(each, ast.Call)]
    stored = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
    return Loop(
        label=f"{text}#{len(twins)}",
        lines=range(node.lineno, node.body[-1].end_lineno + 1),
        head=head,
        header=under_way[-1] if is_for else None,
        targets=frozenset(source.names_in(node.target) if is_for else ()),
        assigned=frozenset(map(source.name_of, stored)),
        counted_first=frozenset(source.name_of(n.target) for n in node.body[:inner] if isinstance(n, ast.AugAssign)),
        only_updates=_PART_OF_UPDATE.issuperset(source.name_of(each.func) for each in calls),
    )


def iterator_at(frame: FrameType, place: int | None) -> Any:
    """Return the iterator of a `for` loop that is under way in a frame, or None if this Python's frames are unknown."""
    if place is None or not _is_layout_known():
        return None
    return _ctypes.PyObj_FromPtr(_address_on_stack(frame, place))


def _address_on_stack(frame: FrameType, place: int) -> int:
    if sys.version_info < (3, 11):
        slots = id(frame) + FrameType.__basicsize__ - WORD
    else:
        data = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + WORD).value
        slots = data + WORD * (9 if sys.version_info < (3, 14) else 10)
    return ctypes.c_size_t.from_address(slots + WORD * (_slot_count(frame.f_code) + place)).value & ~_TAGS


@functools.lru_cache(maxsize=256)
def _slot_count(code: CodeType) -> int:
    return len(variables._slot_names(code))


@functools.cache
def _is_layout_known() -> bool:
    """Return whether a sample loop's iterator is found where it is expected."""
    sample = iter(range(1))
    for _ in sample:
        flow = flow_of(sys._getframe().f_code)
        place = flow.iterators[flow.index_at(sys._getframe().f_lasti)][0][1]
        return sys.version_info < (3, 15) and _address_on_stack(sys._getframe(), place) == id(sample)
    return False


def assign(frame: FrameType, values: dict[str, Any]) -> None:
    """Set variables of a running or suspended frame. A name that its function does not have is passed over."""
    if frame.f_code.co_name == "<module>":
        frame.f_globals.update(values)
    elif values:
        held, names = frame.f_locals, variables._slot_names(frame.f_code)
        held.update({name: value for name, value in values.items() if name in names})
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if (3, 11) <= sys.version_info < (3, 13) and sys.getrefcount(held) <= 3:
            held.clear()  # This copy would keep a step's tensors alive. The job does not hold it.
