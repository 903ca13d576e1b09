"""Reads the loops around a line of the job's source, and tells whether they can end before their work is done.

Only a few forms are known to run to their end: a `for` over something of a fixed length, and a test of the step count
against a fixed limit. Any other form may stop early. Nothing of the job's is called or evaluated.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ....probe.objects import is_a
from . import source
from .source import lines_of, name_of, names_in

_CLOCKS_AND_EVENTS = {"time", "datetime", "monotonic", "perf_counter", "is_set"}
_PASS_THROUGH = ("enumerate", "zip", "reversed", "iter", "tqdm", "track")  # These end only when an argument does.
_STOCK_LOADERS = ("torch.", "torchdata.", "torch_geometric.", "accelerate.", "lightning.", "lightning_fabric.")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class CallSite:
    """Holds the statements around one line of the job's source, through which it has called the optimizer."""

    def __init__(self, file: str, line: int) -> None:
        self._source = source.read(file)
        self._from_outside, self._from_counters = _unfixed_in(file)
        nodes = (node for node in ast.walk(self._source.tree) if isinstance(node, (ast.stmt, *_COMPREHENSIONS)))
        self._around = [node for node in nodes if line in lines_of(node)]  # the outermost first
        self.loops = [node for node in self._around if isinstance(node, (ast.For, ast.While))]

    def loop_lines(self) -> set[int]:
        """Return the lines of these loops, except those that only run once the step count has reached its limit."""
        limits: list[Any] = [node for loop in self.loops for node in ast.walk(loop) if self._is_at_limit(node)]
        at_limit = {number for node in limits for each in node.body for number in lines_of(each)}
        return {number for loop in self.loops for number in lines_of(loop)} - at_limit

    def may_stop_early(self, variables: Mapping[str, Any]) -> bool:
        """Return whether the code around this line could end the training early, given the values of its variables."""
        # Inside a `while` on the step count, it does not matter when a pass over the data ends.
        outer: Iterator[Any] = itertools.takewhile(lambda loop: not self._is_at_limit(loop), self.loops)
        return (
            any(isinstance(loop, ast.For) and not self._is_fixed(loop.iter, variables) for loop in outer)
            or any(map(self._may_leave, self.loops))
            or any(map(self._may_skip_the_step, self._around))
            or any(
                _exits_unobserved(node) for code in (*self.loops, *self._source.functions) for node in ast.walk(code)
            )
        )

    def _is_at_limit(self, node: Any) -> bool:
        """Return whether an `if` or a `while` only compares the step count with a fixed value."""
        if not isinstance(node, (ast.If, ast.While)) or not isinstance(test := node.test, ast.Compare):
            return False
        is_counter = name_of(test.left) in self._source.counters
        return is_counter and all(not _has_call(each) and not self._varies(each) for each in test.comparators)

    def _varies(self, limit: ast.AST) -> bool:
        """Return whether a limit depends on the step at which this run began, on a clock or on a flag."""
        return bool(names_in(limit) & (self._from_counters | self._from_outside))

    def _may_leave(self, node: Any) -> bool:
        """Return whether this part of a loop could leave it, or pass over its steps, before the step limit."""
        if isinstance(node, (ast.Break, ast.Return)):
            return True
        if isinstance(node, ast.While) and not (isinstance(node.test, ast.Constant) or self._is_at_limit(node)):
            return True
        if isinstance(node, ast.If) and self._is_at_limit(node):
            rest = (each for each in node.body + node.orelse if not isinstance(each, (ast.Break, ast.Return)))
            return any(map(self._may_leave, rest))
        if self._tests_outside(node) and any(isinstance(each, ast.Continue) for each in ast.walk(node)):
            return True
        return any(map(self._may_leave, ast.iter_child_nodes(node)))

    def _may_skip_the_step(self, node: ast.AST) -> bool:
        """Return whether a statement around the step could swallow its error, or keep it from being taken."""
        if isinstance(node, ast.Try):
            return any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        if isinstance(node, ast.With):
            return any("suppress" in names_in(item) for item in node.items)
        if isinstance(node, ast.FunctionDef):
            guards = filter(self._tests_outside, node.body)
            return any(isinstance(each, ast.Return) for guard in guards for each in ast.walk(guard))
        return isinstance(node, (ast.AsyncFor, *_COMPREHENSIONS)) or self._tests_outside(node)

    def _tests_outside(self, node: ast.AST) -> bool:
        return isinstance(node, ast.If) and bool(names_in(node.test) & self._from_outside)

    def _is_fixed(self, iterable: ast.expr, variables: Mapping[str, Any]) -> bool:
        """Return whether what a `for` goes over has a fixed length, or no end at all."""
        if isinstance(iterable, (ast.List, ast.Tuple)):
            return True
        if not isinstance(iterable, ast.Call):
            value = _value_of(iterable, variables)
            value = value.iterable if is_a(value, "tqdm.std", "tqdm") else value
            is_cut = isinstance(value, range) and self._varies(iterable) and not self._has_fixed_range(iterable)
            return _has_fixed_length(value) and not is_cut
        function, arguments = name_of(iterable.func), iterable.args
        if function in ("range", "trange") and arguments:
            stop = arguments[:2][-1]
            return not self._varies(stop) and (len(arguments) == 1 or name_of(arguments[0]) not in names_in(stop))
        if any(_value_of(iterable.func, variables) is endless for endless in (itertools.count, itertools.cycle)):
            return True
        if wrapper := next((each for each in self._source.functions if getattr(each, "name", "") == function), None):
            given: dict[str, Any] = {
                name.arg: [] for name, each in zip(wrapper.args.args, arguments) if self._is_fixed(each, variables)
            }
            return isinstance(iterable.func, ast.Name) and self._passes_all_on(wrapper, given)
        sources = arguments if function in ("zip", "iter") else arguments[:1]
        return function in _PASS_THROUGH and bool(sources) and all(self._is_fixed(each, variables) for each in sources)

    def _passes_all_on(self, generator: ast.AST, fixed: dict[str, Any]) -> bool:
        """Return whether a generator, such as a prefetcher, only loops to the end of the `fixed` variables."""
        nodes = list(ast.walk(generator))
        for node in nodes:
            if isinstance(node, ast.Assign):
                fixed.update(
                    dict.fromkeys(map(name_of, node.targets), [] if self._is_fixed(node.value, fixed) else None)
                )
        passes = [node.iter for node in nodes if isinstance(node, ast.For)]
        ways_to_stop = (ast.If, ast.While, ast.Try, ast.With, ast.Break, ast.Return, ast.YieldFrom)
        is_straight = not any(isinstance(node, ways_to_stop) for node in nodes)
        return is_straight and bool(passes) and all(self._is_fixed(each, fixed) for each in passes)

    def _has_fixed_range(self, variable: ast.expr) -> bool:
        """Return whether each value that the source gives to this variable is a range with a fixed end."""
        values = [value for names, value in self._source.assignments if name_of(variable) in names]
        return all(isinstance(value, ast.Call) and self._is_fixed(value, {}) for value in values)


@functools.cache
def _unfixed_in(file: str) -> tuple[set[str], set[str]]:
    """Return the variables that cannot serve as a fixed limit: those that come from a clock or a flag, and those that
    come from the step at which this run began."""
    text, flags = source.read(file), set[str]()
    for node in (node for function in text.functions for node in ast.walk(function)):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            flags.update(node.names)
        elif isinstance(node, ast.Assign) and getattr(node.value, "value", None) is True:
            flags.update(map(name_of, node.targets))
    return text.derived_from((_CLOCKS_AND_EVENTS | flags) - text.counters - {""}), text.derived_from(text.counters)


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) and name_of(each.func) != "len" for each in ast.walk(node))


def _value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Return the value of a variable, or of its attribute or item. Return None if only running code could tell."""
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, variables)
        return inspect.getattr_static(owner, node.attr, None)
    if isinstance(node, ast.Subscript) and type(owner := _value_of(node.value, variables)) is dict:
        return owner.get(name_of(node))
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def _has_fixed_length(value: Any) -> bool:
    """Return whether this is a plain container, or a stock loader of an indexed dataset whose sampler has a length."""
    if type(value) in (range, list, tuple, dict, torch.Tensor) or is_a(value, "numpy", "ndarray"):
        return True
    if not type(value).__module__.startswith(_STOCK_LOADERS):
        return False
    held = vars(vars(value).get("base_dataloader", value))
    batches = held.get("batch_sampler")
    samplers = [held.get("sampler")] if batches is None else [batches, getattr(batches, "sampler", batches)]
    is_indexed = held.get("_dataset_kind") == torch.utils.data.dataloader._DatasetKind.Map
    return is_indexed and all(hasattr(type(each), "__len__") for each in samplers)


def _exits_unobserved(node: ast.AST) -> bool:
    """Return whether this node ends the process in a way that no hook sees. `sys.exit` has a hook."""
    if isinstance(node, ast.Raise):
        return node.exc is not None and ast.unparse(node.exc).startswith("SystemExit")
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("exit", "quit")
