"""Puts the trees of `values.Reader` back into a job's values, in place where it can.

An object that the new attempt lacks is made only of a class that is imported already and whose attributes the reader
would read, and none of its code is run.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pathlib
import sys
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ....probe.objects import is_a
from ..tensors import packing
from . import generators, iterators, large_values, sealed, values
from .data_position import TrackedIterator
from .values import MISSING, SCALARS

_YEAR_S, _NANOSECONDS = 365 * 86400, 10**10
_STOCK = (int, float, str)  # as the factory of a defaultdict


class Lost(Exception):
    """Raised when a saved value cannot be made again."""


class Restorer:
    """Restores values, and keeps what could not be done exactly. `large` is what `LargeValues.saved` returned."""

    def __init__(self, reader: values.Reader, large: dict[int, Any] | None = None) -> None:
        """`reader` has taken this attempt's baseline."""
        self._originals, self._saved = reader.originals, large or {}
        self.own: set[str] = set()  # the names of clocks and flags, which keep this attempt's values
        self.loaders: dict[str, Any] = {}
        self.name = ""  # of the variable that is being restored
        self.lost: list[str] = []  # variables that the job now lacks, in part or whole
        self.doubts: list[str] = []  # differences, for the user
        self.is_repeated_step = False  # It has gone through the step again, and has its batch.
        self.afterwards: list[Callable[[], object]] = []  # to be called once it has finished that step
        self.start: Callable[[Any], object] = lambda generator: next(generator, None)
        self.counts_anew = False  # A loop has been left as it is.
        self.moved: dict[int, int] = {}  # a counter's latest item, and what it would have been

    def variables(self, trees: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
        """Restore the values `now` to these trees, and return those that are new objects, to be assigned."""
        found = {}
        for name, tree in trees.items():
            self.name = name
            found.update(self.parts({name: tree}, now))
        return found

    def doubt(self, what: str) -> None:
        self.doubts.append(f"`{self.name}` {what}")

    def parts(self, trees: Mapping[Any, Any], now: Mapping[Any, Any]) -> dict[Any, Any]:
        found = {}
        for key, tree in trees.items():
            current = now.get(key, MISSING)
            if type(tree) in SCALARS and current is not MISSING and _is_attempts_own(tree, key in self.own):
                continue
            try:
                if (value := self.value(tree, current)) is not current:
                    found[key] = value
            except Lost:
                if current is MISSING or current is None:
                    self.lost.append(self.name)
                else:
                    self.doubt("could not be saved, and is as this attempt has made it")
        return found

    def value(self, tree: Any, current: Any) -> Any:
        """Return `current`, restored in place, or else a new value. Raise Lost if there can be none."""
        if type(tree) in SCALARS:
            return current if type(current) is type(tree) and current == tree else tree
        if tree[0] in iterators.RESTORERS:
            if current is MISSING or current is None:
                raise Lost
            if not self.is_repeated_step:
                iterators.restore(tree, current, self)
            return current
        return getattr(self, f"_{tree[0]}", self._other)(tree[1], tree[2], current)

    def in_place(self, tree: Any, iterator: Any) -> None:
        """Restore an iterator that a loop or another iterator holds, and that no new one can replace."""
        with contextlib.suppress(Lost):
            if type(tree) in SCALARS or self.value(tree, iterator) is iterator:
                return
        self.doubt(iterators.ELSEWHERE)

    def _pass(self, loader: str, _: object, current: Any) -> Any:
        if type(current) is TrackedIterator or loader not in self.loaders:
            return current
        return iter(self.loaders[loader])

    def _other(self, _kind: object, _content: object, current: Any) -> Any:
        return current

    def _sealed(self, _kind: object, stamp: Any, current: Any) -> Any:
        if not sealed.is_sealed(type(current)) or sealed.stamp_of(current) != stamp:
            raise Lost
        return current

    def _path(self, _: object, text: str, current: Any) -> Any:
        return current if str(current) == text else pathlib.Path(text)

    def _enum(self, kind: str, name: str, _current: Any) -> Any:
        return _class_named(kind)[name]

    def _set(self, _: object, items: set[Any], current: Any) -> Any:
        return _refilled(current, items) if isinstance(current, set) else items

    def _random(self, _: object, state: Any, current: Any) -> Any:
        made = current if generators.is_generator(type(current)) else generators.made_for(state)
        generators.set_state(made, state)
        return made

    def _tensor(self, is_original: bool, content: Any, current: Any) -> Any:
        return self._put_small(packing.tensor_of(*content), current, is_original)

    def _device(self, is_original: bool, tensor: Any, current: Any) -> Any:
        return self._put_small(tensor, current, is_original)

    def _put_small(self, saved: Any, current: Any, is_original: bool) -> Any:
        return _put(saved, current, in_place=is_original and id(current) in self._originals)

    def _number(self, _: object, content: Any, _current: Any) -> Any:
        return packing._array_of(*content)

    def _array(self, is_original: bool, content: Any, current: Any) -> Any:
        return self._put_small(sys.modules["numpy"].asarray(packing._array_of(*content)), current, is_original)

    def _list(self, kind: Any, trees: list[Any], current: Any) -> Any:
        is_alike = values.name_of(type(current)) == kind[0]
        before = list(current) if is_alike else []
        items = [self.value(tree, before[n] if n < len(before) else MISSING) for n, tree in enumerate(trees)]
        if any(each is MISSING for each in items):
            raise Lost
        if is_alike and len(items) == len(before) and all(one is other for one, other in zip(items, before)):
            return current
        if is_alike and not isinstance(current, tuple):
            return _refilled(current, items)
        made = type(current) if is_alike else _class_named(kind[0])
        if issubclass(made, tuple):
            return tuple.__new__(made, items)
        return _refilled(collections.deque(maxlen=kind[1]) if made is collections.deque else list.__new__(made), items)

    def _dict(self, kind: Any, trees: dict[Any, Any], current: Any) -> Any:
        if not isinstance(current, dict):
            made, factory = _class_named(kind[0]), _class_named(kind[1]) if kind[1] else None
            current = collections.defaultdict(factory) if made is collections.defaultdict else made.__new__(made)
        for key in [key for key in current if key not in trees]:
            _remove(current, key)
        return self._partial("", trees, current)

    def _object(self, kind: str, trees: dict[str, Any], current: Any) -> Any:
        if values.name_of(type(current)) != kind:
            made = _class_named(kind)
            if issubclass(made, (torch.nn.Module, types.FunctionType, type)):
                if values.WEIGHTS in trees or current is not MISSING:
                    raise Lost
                return current
            if any(type(each) is tuple and each[0] == "other" for each in trees.values()):
                raise Lost  # It would lack an attribute, as a scheduler would its optimizer.
            current = types.SimpleNamespace() if made is types.SimpleNamespace else object.__new__(made)
        if values.WEIGHTS in trees and not self.fill(trees[values.WEIGHTS], large_values.tensors_of(current)):
            raise Lost
        return self._partial("", {name: tree for name, tree in trees.items() if name != values.WEIGHTS}, current)

    def _partial(self, _: object, trees: dict[Any, Any], current: Any) -> Any:
        """Restore some of the items of a dict, or of the attributes of an object."""
        if current is MISSING or type(current) in SCALARS:
            raise Lost
        is_dict = isinstance(current, dict)
        for key, value in self.parts(trees, dict(dict.items(current)) if is_dict else values.parts_of(current)).items():
            if is_dict:
                current[key] = value
            elif isinstance(current, types.FunctionType) and key in current.__code__.co_freevars:
                dict(zip(current.__code__.co_freevars, current.__closure__ or ()))[key].cell_contents = value
            elif isinstance(current, (type, torch.nn.Module)):
                setattr(current, key, value)
            else:
                object.__setattr__(current, key, value)
        return current

    def fill(self, tree: Any, current: Any) -> bool:
        """Restore a large value strictly in place, and return whether that could be done."""
        if tree[0] != "large" or (tree[1] not in self._saved and not large_values.tensors_of(current)):
            return True  # It holds other things than plain data, which the job has made anew.
        try:
            return self._large(tree[1], tree[2], current, in_place=True) is current
        except Lost:
            return False

    def _large(self, serial: int, facts: Any, current: Any, in_place: bool = False) -> Any:
        stamp, has_changed, is_from_weights = facts
        if serial not in self._saved:
            if current is MISSING or (has_changed and (is_from_weights or not self.is_repeated_step)):
                raise Lost
            return current
        saved, last_stamp, is_trusted, is_original = self._saved[serial]
        if isinstance(saved, list) and len(saved) > stamp[0]:
            saved, last_stamp = saved[: stamp[0]], stamp if _begins_as(saved, stamp) else None
        value = _put(saved, current, in_place=in_place or is_original)
        if self.is_repeated_step and last_stamp != stamp and is_trusted and large_values.tensors_of(saved):
            self.afterwards.append(functools.partial(_put, saved, value, in_place=True))
        elif last_stamp != stamp or not is_trusted:
            self.doubt("is too large to copy at each step, and is as it was at the failure")
        return value


def _begins_as(items: list[Any], stamp: Any) -> bool:
    """Return whether a list has only grown since it had this stamp. A tensor's version is not saved."""
    return bool(large_values.tensors_of(items)) or large_values.stamp_of(items[: stamp[0]]) == stamp


def _is_attempts_own(value: Any, has_such_name: bool) -> bool:
    """Return whether a scalar is a reading of a clock, or a flag that a clock or a signal sets."""
    if type(value) is float:
        return has_such_name or abs(value - time.time()) < _YEAR_S
    return has_such_name and (type(value) is bool or (type(value) is int and value > _NANOSECONDS))


def _remove(mapping: Any, key: Any) -> None:
    (collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict).__delitem__(mapping, key)


def _refilled(container: Any, items: Any) -> Any:
    container.clear()
    (container.update if isinstance(container, (set, dict)) else container.extend)(items)
    return container


def _put(saved: Any, current: Any, in_place: bool) -> Any:
    """Return `current` if it equals a saved tensor, array or container, or has been made to; else a copy of that.

    Only a tensor that the job had before its loop is written to. Any other may be a view of the dataset.
    """
    if isinstance(saved, torch.Tensor):
        if not isinstance(current, torch.Tensor) or (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.clone()
        saved = saved.to(current.device)
        if current.grad_fn is not None:  # The job may yet run its backward pass.
            current.data = saved.clone()
        elif not torch.equal(current.cpu(), saved.cpu()):
            if not (in_place or current.requires_grad) or current.is_inference():
                return saved.clone()
            current.data.copy_(saved)
        return current
    if is_a(saved, "numpy", "ndarray"):
        is_alike = type(current) is type(saved) and (current.shape, current.dtype) == (saved.shape, saved.dtype)
        if is_alike and in_place and current.flags.writeable:
            current[...] = saved
        return current if is_alike and current.tobytes() == saved.tobytes() else saved.copy()
    return _put_items(saved, current, in_place) if large_values.is_container(saved) else saved


def _put_items(saved: Any, current: Any, in_place: bool) -> Any:
    if type(current) is not type(saved) or isinstance(saved, set):
        return _refilled(current, saved) if type(current) is type(saved) else saved
    if isinstance(saved, dict):
        return _refilled(current, {key: _put(each, current.get(key), in_place) for key, each in saved.items()})
    before = list(current)[: len(saved)] + [None] * (len(saved) - len(current))
    items = [_put(each, old, in_place) for each, old in zip(saved, before)]
    if not isinstance(current, tuple):
        return _refilled(current, items)
    is_same = all(
        new is old or (type(new) in SCALARS and type(old) in SCALARS and new == old) for new, old in zip(items, before)
    )
    return current if is_same and len(items) == len(current) else tuple(items)


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    found = types.FunctionType if name == "builtins:function" else found
    if not isinstance(found, type) or not (found in _STOCK or values.is_read(found)):
        raise Lost
    return found
