"""Reads a job's plain values as trees of plain data, and finds what has changed in them. `restorer` puts that back.

A tree is a scalar, or a triple whose first item names its kind. Two trees are equal if their values are. A value that
cannot be compared at each step, since it is large or on a GPU, is a list, which no baseline has, so it always counts
as changed. Nothing here calls the job's code or waits for a GPU.
"""

from __future__ import annotations

import collections
import enum
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ....probe import hooks
from ..tensors import packing
from ..tracking import frames
from . import generators, iterators, large_values, sealed
from .kinds import LARGEST_CAPTURED, GradScaler
from .large_values import is_container

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size))
MOST_ITEMS, MOST_TENSORS, DEEPEST, MOST_NODES = 512, 16, 10, 2000  # Beyond the first two, a container is large.
OTHER = ("other", "", None)  # an object that holds nothing of a training's progress, or is saved in another way
WEIGHTS = "weights and buffers"
MISSING: Any = object()

# Their objects show, log, configure or launch a training, and have no say in what it learns.
_BYSTANDERS = {
    *("torch", "numpy", "transformers", "tokenizers", "tiktoken", "sentencepiece", "datasets", "pandas", "accelerate"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "deepspeed", "omegaconf", "hydra", "mpi4py", "ray", "PIL"),
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "matplotlib", "psutil", "IPython"),
    *("hangdog", "_hangdog", "builtins", "_pytest"),
}
# The last two, a scaler's and a LightningModule's, have the addresses of objects as their keys.
_OF_ANY_MODULE = frozenset((*vars(torch.nn.Module()), "_per_optimizer_states", "_metric_attributes"))


class TooDeep(Exception):
    """Raised when a value has too many parts to be read at each step."""


class Reader:
    """Reads values as trees. `claimed` has the ids of objects that are saved in another way."""

    def __init__(self, claimed: set[int] | None = None) -> None:
        self.claimed = claimed or set()
        self.large = large_values.LargeValues()
        self.nodes = 0  # read for the latest value, without scalars
        self.hides_unchanged = False  # A tensor that cannot be compared counts as changed only if it is known to be.
        self.originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] = {}  # of those originals that are on a GPU
        self._is_baseline = False
        self._path: list[int] = []

    def baseline(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return trees of these values, for `changes` to compare with. This may wait for a GPU."""
        self._is_baseline = True
        try:
            return self.trees(named)
        finally:
            self._is_baseline = False

    def trees(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return a tree for each of these values that has any state."""
        return {name: tree for name, value in list(named.items()) if (tree := self.variable(value)) is not OTHER}

    def variable(self, value: Any) -> Any:
        """Return the tree of a value that is no part of another."""
        self.nodes, self._path = 0, []
        try:
            return self.tree(value)
        except Exception as error:  # It has too many parts, or is of a kind that only looks like a known one.
            if hooks._from_signal_handler(error):
                raise
            return "opaque", type(value).__name__, None

    def tree(self, value: Any) -> Any:
        if (kind := type(value)) in SCALARS:
            return value
        if not (read := _reader_of(kind)) or id(value) in self._path:
            return OTHER
        self.nodes += 1
        if self.nodes > MOST_NODES or len(self._path) > DEEPEST:
            raise TooDeep
        self._path.append(id(value))
        tree = read(self, value)
        self._path.pop()
        return tree

    def _items(self, items: Any) -> dict[Any, Any]:
        if SCALARS.issuperset(map(type, items.values())):
            return dict(items)
        return {key: item if type(item) in SCALARS else self.tree(item) for key, item in list(items.items())}

    def as_large(self, value: Any) -> Any:
        first = (
            next(iter(dict.values(value) if isinstance(value, dict) else value), None) if is_container(value) else value
        )
        if self._is_claimed(first) and isinstance(first, torch.Tensor):
            return OTHER
        return self.large.tree(value, self._is_baseline, self.hides_unchanged) or OTHER

    def _is_claimed(self, value: Any) -> bool:
        """Return whether a value is saved in another way, as is a tensor that shares a weight's memory."""
        return id(value) in self.claimed or (type(value) is torch.Tensor and value.data_ptr() in self.claimed)

    def _mapping(self, value: Any) -> Any:
        if len(value) > MOST_ITEMS or _has_many_tensors(dict.values(value)):
            return self.as_large(value)
        if not (SCALARS.issuperset(map(type, value)) or packing.is_plain(list(value))):
            return OTHER
        factory = value.default_factory if type(value) is collections.defaultdict else None
        kind = name_of(type(value)), name_of(factory) if isinstance(factory, type) else ""
        return "dict", kind, self._items(value if type(value) is dict else dict(dict.items(value)))

    def _sequence(self, value: Any) -> Any:
        if len(value) > MOST_ITEMS or _has_many_tensors(value):
            return self.as_large(value)
        items = list(value) if SCALARS.issuperset(map(type, value)) else list(map(self.tree, list(value)))
        return "list", (name_of(type(value)), value.maxlen if type(value) is collections.deque else None), items

    def _set(self, value: Any) -> Any:
        if len(value) > MOST_ITEMS:
            return self.as_large(value)
        return ("set", "", set(value)) if SCALARS.issuperset(map(type, value)) or packing.is_plain(value) else OTHER

    def _is_original(self, value: Any) -> bool:
        if self._is_baseline:
            self.originals[id(value)] = value
        return id(value) in self.originals

    def _tensor(self, value: Any) -> Any:
        if value.layout != torch.strided or value.is_quantized or value.is_meta or self._is_claimed(value):
            return OTHER
        if value.numel() * value.element_size() > LARGEST_CAPTURED:
            return self.as_large(value)
        is_original = self._is_original(value)
        if value.is_cpu:
            data = packing.bytes_of(value if value.is_contiguous() else value.detach().contiguous())
            return "tensor", is_original, (data, packing.dtype_name(value.dtype), tuple(value.shape))
        if self._is_baseline:
            self._versions[id(value)] = value._version
        is_hidden = self.hides_unchanged and is_original and self._versions[id(value)] == value._version
        return OTHER if self._is_baseline or is_hidden else ["device", is_original, value.detach()]

    def _array(self, value: Any) -> Any:
        if value.dtype.hasobject or value.dtype.names:
            return OTHER
        if value.nbytes > LARGEST_CAPTURED:
            return self.as_large(value)
        is_array = type(value).__name__ == "ndarray"
        content = value.tobytes(), value.dtype.str, value.shape
        return "array" if is_array else "number", is_array and self._is_original(value), content

    def _object(self, value: Any) -> Any:
        return OTHER if id(value) in self.claimed else ("object", name_of(type(value)), self._items(parts_of(value)))

    def _module(self, value: Any) -> Any:
        """Read a module's own plain attributes, and its weights if it was made after the others were handed over."""
        held = self._items(parts_of(value))
        if id(value) not in self.claimed and not self.claimed.issuperset(map(id, large_values.tensors_of(value))):
            held[WEIGHTS] = self.as_large(value)
        return "object", name_of(type(value)), held

    def _random(self, value: Any) -> Any:
        return OTHER if id(value) in self.claimed else ("random", "", generators.state_of(value))

    def _sealed(self, value: Any) -> Any:
        return OTHER if id(value) in self.claimed else ("sealed", name_of(type(value)), sealed.stamp_of(value))

    def _class(self, value: Any) -> Any:
        is_read = frames.is_jobs_class(value) and not issubclass(value, enum.Enum)
        held = self._items(parts_of(value)) if is_read else {}
        held = {name: tree for name, tree in held.items() if tree is not OTHER}
        return ("object", name_of(type(value)), held) if held else OTHER

    def _function(self, value: Any) -> Any:
        has_cells = value.__closure__ and id(value.__code__) not in self.claimed
        if not (has_cells or vars(value)) or not frames.is_jobs(value.__code__.co_filename):
            return OTHER
        return "object", name_of(type(value)), self._items(parts_of(value) if has_cells else vars(value))


def _has_many_tensors(items: Any) -> bool:
    return len(items) > MOST_TENSORS and isinstance(next(iter(items)), torch.Tensor)


@frames.by_class
def name_of(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"


@frames.by_class
def _is_bystander(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_known = str(kind.__module__).partition(".")[0] in _BYSTANDERS or "-packages/" not in file
    return is_known and not frames.is_jobs_class(kind)


def parts_of(thing: Any) -> Mapping[str, Any]:
    """Return an object's attributes by name, or a function's closure. Those of torch's own workings are left out."""
    if isinstance(thing, types.FunctionType):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or ())
        return {**vars(thing), **{name: cell.cell_contents for name, cell in cells if cell != types.CellType()}}
    if isinstance(thing, type):
        return {name: each for name, each in vars(thing).items() if not name.startswith(("__", "_abc"))}
    held = getattr(thing, "__dict__", None)
    if held is None:
        slots = (name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ()))
        return {name: getattr(thing, name, None) for name in slots}
    if not isinstance(thing, (torch.nn.Module, GradScaler)):
        return held  # type: ignore[no-any-return]
    names = held.keys() - _OF_ANY_MODULE
    if isinstance(thing, torch.nn.Module) and _is_bystander(type(thing)):
        is_wrapper = type(thing).__module__.startswith(("torch.nn.parallel", "torch._", "torch.dist", "deepspeed"))
        names = set() if is_wrapper else {name for name in names if name[0] != "_" and type(held[name]) in SCALARS}
    unsaved = {name: held["_buffers"][name] for name in held.get("_non_persistent_buffers_set", ())}
    is_of_metrics = held.get("_modules") and next(thing.parameters(), None) is None  # It has no component.
    return {**{name: held[name] for name in names}, **unsaved, **(held["_modules"] if is_of_metrics else {})}


@frames.by_class
def is_read(kind: type) -> bool:
    return _reader_of(kind) is not None


@frames.by_class
def _reader_of(kind: type) -> Callable[[Reader, Any], Any] | None:
    """Return the method that reads a value of this type, or None if such a value has no state to be saved."""
    numpy: Any = sys.modules.get("numpy")
    if kind in (torch.Tensor, torch.nn.Parameter):
        return Reader._tensor
    if numpy and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
        return Reader._array
    if generators.is_generator(kind):
        return Reader._random
    if sealed.is_sealed(kind):
        return Reader._sealed
    if iterators.is_iterator(kind):
        return lambda reader, value: iterators.tree_of(value, reader) or OTHER
    readers: dict[Any, Any] = {
        (torch.optim.Optimizer, torch.utils.data.IterableDataset, torch.utils.data.Sampler): None,
        type: Reader._class,
        (torch.utils.data.DataLoader, BaseException): None,
        enum.Enum: lambda _, value: ("enum", name_of(type(value)), value.name),
        pathlib.PurePath: lambda _, value: ("path", "", str(value)),
        dict: Reader._mapping,
        (list, tuple, collections.deque): Reader._sequence,
        set: Reader._set,
        torch.nn.Module: Reader._module,
        types.FunctionType: Reader._function,
        (torch.optim.lr_scheduler.LRScheduler, GradScaler, types.SimpleNamespace): Reader._object,
    }
    if base := next((each for each in readers if issubclass(kind, each)), None):
        return readers[base]  # type: ignore[no-any-return]
    if _is_bystander(kind) and (kind.__module__, kind.__name__) != ("argparse", "Namespace"):
        return None
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    return Reader._object if has_attributes else lambda _, value: ("opaque", type(value).__name__, None)


def changes(now: dict[Any, Any], base: dict[Any, Any]) -> dict[Any, Any]:
    """Return those of the trees `now` that differ from the baseline's. Of a dict or an object, only such parts."""
    found = {key: tree for key, tree in now.items() if tree is not (old := base.get(key, MISSING)) and tree != old}
    for key, tree in found.items():
        if type(tree) is tuple and tree[0] in ("dict", "object") and _kind_of(base.get(key)) == tree[:2]:
            before = base[key][2]
            found[key] = "changed", [each for each in before if each not in tree[2]], changes(tree[2], before)
    return found


def unlike(trees: dict[str, Any], others: dict[str, Any]) -> list[str]:
    """Return the names of those `trees` that are not known to equal the others."""
    return [name for name, tree in trees.items() if packing.pack(tree)[1] or tree != others.get(name, MISSING)]


def _kind_of(tree: Any) -> Any:
    return tree[:2] if type(tree) is tuple else None


def patched(base: dict[Any, Any], changed: dict[Any, Any]) -> dict[Any, Any]:
    """Return the trees of a baseline with the result of `changes` applied, which may be another attempt's."""
    found = dict(base)
    for key, tree in changed.items():
        if type(tree) is tuple and tree[0] == "changed":
            old = base.get(key)
            kind, name, before = old if type(old) is tuple and type(old[2]) is dict else ("partial", "", {})
            tree = kind, name, patched({k: v for k, v in before.items() if k not in tree[1]}, tree[2])
        found[key] = tree
    return found


def opaque_in(trees: Any, path: str = "") -> Iterator[str]:
    """Yield the names of the values within these trees whose state cannot be read."""
    for key, tree in trees.items() if type(trees) is dict else enumerate(trees):
        if type(tree) is tuple and tree[0] == "opaque":
            yield f"{path or key}"
        elif type(tree) is tuple and tree[0] in ("dict", "object", "list"):
            yield from opaque_in(tree[2], path or str(key))
