"""What is saved of each kind of object that a job hands over."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ....probe.objects import is_a
from .. import CannotResume
from ..tensors import packing, samples, shard_items
from ..tensors.replicas import is_sharded

if TYPE_CHECKING:
    from ..load.saved_state import Saved

LARGEST_IN_MARK = 1 << 16  # bytes of one buffer, or of one object
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Entry(NamedTuple):
    key: str
    value: Any  # a tensor, or plain data with tensors in it
    like: Any = None  # the weight that is held by the same ranks
    is_extra: bool = False  # only for readers other than us, so replicas need not agree on it


class Part:
    changes_in_update = False  # so its mark is also taken when an update ends
    is_alike_everywhere = False
    is_trained = False  # a module with weights that an optimizer changes

    def __init__(self, name: str) -> None:
        self.name = name

    def outline(self) -> dict[str, str]:
        """What must be the same in the job that loads it."""
        return {}

    def review(self) -> None:
        """Called before the first mark, and then ever more rarely."""

    def mark(self) -> Any:
        """What may change within a step. It is packed at once."""

    def go_to(self, mark: Any) -> None:
        """Take a value that `mark` gave."""

    def entries(self, ahead: int) -> Iterator[Entry]:
        """What is too large for a mark. `ahead`: updates that Python has finished and the device has not begun."""
        yield from ()

    def load(self, saved: Saved) -> None:
        """Take the values that `entries` gave."""

    def followers(self) -> list[Any]:
        """The tensors among its entries that something other than an optimizer may change, such as an EMA."""
        return []

    def load_followers(self, saved: Saved) -> None:
        """Take the values of those alone."""

    def doubts(self) -> list[str]:
        return []


def describe(tensor: Any) -> str:
    shape = shard_items.layout_of(tensor) if is_sharded(tensor) else list(tensor.shape)
    return f"{packing.dtype_name(tensor.dtype)} {shape}"


def named_modules(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Its modules under the names that they have without wrappers."""
    yield prefix, module
    wraps = isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel))
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, prefix if wraps or name in _WRAPPERS else f"{prefix}.{name}")


class Weights(Part):
    """A module, read without `state_dict`, whose hooks may communicate or free what a stuck forward pass holds."""

    changes_in_update = True

    def __init__(self, name: str, module: Any, trained: set[int]) -> None:
        super().__init__(name)
        modules = list(named_modules(module, name))
        for _, each in modules:
            if is_a(each, "torch.distributed.fsdp", "FullyShardedDataParallel"):
                raise NotImplementedError("FSDP1 is not supported; `fully_shard` is")
            if is_a(each, "torch.distributed.fsdp", "FSDPModule"):
                each.reshard()  # after a forward pass it may hold the gathered weights
        self.weights = {f"{at}.{k}": p for at, each in modules for k, p in each._parameters.items() if p is not None}
        self._frozen = {key: weight for key, weight in self.weights.items() if id(weight) not in trained}
        self.is_trained = len(self._frozen) < len(self.weights)
        self._buffers = {
            f"{at}.{key}": (each, key)
            for at, each in modules
            for key, buffer in each._buffers.items()
            if buffer is not None and key not in each._non_persistent_buffers_set
        }
        self._large = {key for key, buffer in self._buffers_now().items() if _is_large(buffer)}
        stock = torch.nn.Module.get_extra_state
        self._extras = {at: each for at, each in modules if type(each).get_extra_state is not stock}

    def _buffers_now(self) -> dict[str, Any]:
        return {key: module._buffers[name] for key, (module, name) in self._buffers.items()}

    def _small_buffers(self) -> list[list[Any]]:
        """By type and device, since each group is copied in one piece."""
        groups: dict[Any, list[Any]] = {}
        for key, buffer in self._buffers_now().items():
            if key not in self._large:
                groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        return list(groups.values())

    def outline(self) -> dict[str, str]:
        return {key: describe(tensor) for key, tensor in {**self.weights, **self._buffers_now()}.items()}

    def mark(self) -> Any:
        if not (self._buffers or self._extras):
            return None
        flat = [torch.cat([each.detach().reshape(-1) for each in group]) for group in self._small_buffers()]
        return flat, {at: module.get_extra_state() for at, module in self._extras.items()}

    def go_to(self, mark: Any) -> None:
        for group, flat in zip(self._small_buffers(), mark[0]):
            sizes = [each.numel() for each in group]
            if sum(sizes) != len(flat):
                raise CannotResume(f"the buffers of `{self.name}` have other sizes than they were saved with")
            for buffer, values in zip(group, flat.split(sizes)):
                buffer.data.copy_(values.view(buffer.shape))
        for at, state in mark[1].items():
            self._extras[at].set_extra_state(state)

    def entries(self, ahead: int) -> Iterator[Entry]:
        first = next(iter(self.weights.values()), None)
        yield from (Entry(key, weight, weight) for key, weight in self.weights.items())
        for key, buffer in self._buffers_now().items():
            yield Entry(key, buffer, buffer) if key in self._large else Entry(key, buffer, first, is_extra=True)

    def load(self, saved: Saved) -> None:
        for key, tensor in {**self.weights, **self._buffers_now()}.items():
            if key in self.weights or key in self._large:
                saved.copy_into(key, tensor)

    def _followers(self) -> dict[str, Any]:
        large = (
            {key: buffer for key, buffer in self._buffers_now().items() if key in self._large} if self._large else {}
        )
        return {**self._frozen, **large}

    def followers(self) -> list[Any]:
        return list(self._followers().values())

    def load_followers(self, saved: Saved) -> None:
        for key, tensor in self._followers().items():
            saved.copy_into(key, tensor)


def _is_large(buffer: Any) -> bool:
    return is_sharded(buffer) or shard_items.size_of(buffer) > LARGEST_IN_MARK


class Optimizer(Part):
    """Its state is put back as it was, since `load_state_dict` would cast it to the type of the weights."""

    changes_in_update = True
    updates_per_step = 1

    def __init__(self, name: str, optimizer: Any) -> None:
        super().__init__(name)
        self.stepper = optimizer  # whose `step` makes an update
        sharded = is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
        self._holder = optimizer.optim if sharded else optimizer
        self._groups = [*optimizer.param_groups, *(self._holder.param_groups if sharded else ())]
        self._is_stock = type(self._holder).state_dict is torch.optim.Optimizer.state_dict
        self._state_is_own = sharded
        self.trained = samples.parameters(optimizer)
        self._names: dict[str, Any] = {}
        self._loose: dict[str, Any] = {}

    def name_weights(self, names: dict[int, str]) -> None:
        """By their keys in the modules. Those that are in none are saved here."""
        keys = [names.get(id(weight), f"{self.name}.weight.{place}") for place, weight in enumerate(self.trained)]
        self._loose = {key: weight for key, weight in zip(keys, self.trained) if id(weight) not in names}
        self._names = {f"{self.name}.state.{key.removeprefix('model.')}": each for key, each in zip(keys, self.trained)}

    def is_as_given(self) -> bool:
        """Whether it still trains the same weights, in the same groups."""
        return list(map(id, samples.parameters(self.stepper))) == list(map(id, self.trained))

    def follow_groups(self) -> None:
        """`load_state_dict` replaces them."""
        self._groups = [*self.stepper.param_groups, *(self._holder.param_groups if self._state_is_own else ())]

    def outline(self) -> dict[str, str]:
        weights = f"{len(self._names)} weights ({zlib.crc32(repr(list(self._names)).encode()):x})"
        kind = f"{type(self._holder).__name__} of {weights} in {len(self._groups)} groups"
        return {self.name: kind, **{key: describe(weight) for key, weight in self._loose.items()}}

    def mark(self) -> Any:
        return [{**group, "params": None, "param_names": None} for group in self._groups]

    def go_to(self, mark: Any) -> None:
        for group, settings in zip(self._groups, mark):
            for key, value in settings.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(value)
                elif key not in ("params", "param_names"):
                    group[key] = value

    def entries(self, ahead: int) -> Iterator[Entry]:
        yield from (Entry(key, weight, weight) for key, weight in self._loose.items())
        if not self._is_stock:
            yield Entry(self.name, self._holder.state_dict())
            return
        for prefix, weight in self._names.items():
            for key, value in dict(self._holder.state.get(weight, {})).items():
                counts_ahead = ahead and key == "step" and not getattr(value, "is_cuda", False)
                like = None if self._state_is_own else weight
                yield Entry(f"{prefix}.{key}", value - ahead if counts_ahead else value, like)

    def load(self, saved: Saved) -> None:
        for key, weight in self._loose.items():
            saved.copy_into(key, weight)
        if not self._is_stock:
            self._holder.load_state_dict(saved.value(self.name, self.trained))
            self.follow_groups()
            return
        for prefix, weight in self._names.items():
            self._holder.state.pop(weight, None)  # first, so that the device need not hold two
            if keys := saved.keys_under(prefix):
                self._holder.state[weight] = {key: saved.value(f"{prefix}.{key}", [weight]) for key in keys}


class Scaler(Part):
    """A GradScaler, whose `state_dict` would wait for the device."""

    def __init__(self, name: str, scaler: Any) -> None:
        super().__init__(name)
        self._scaler = scaler

    def mark(self) -> Any:
        scale = getattr(self._scaler, "_scale", None)  # a disabled one has none
        return None if scale is None else (scale, self._scaler._growth_tracker)

    def go_to(self, mark: Any) -> None:
        self._scaler.load_state_dict(
            {**self._scaler.state_dict(), "scale": float(mark[0]), "_growth_tracker": int(mark[1])}
        )


class Stateful(Part):
    """Anything with a state dict. A small one goes into each mark, and a large one is read when it is needed."""

    def __init__(self, name: str, thing: Any, weights: list[Any]) -> None:
        super().__init__(name)
        self._thing, self._weights = thing, weights
        self._is_large = False
        self.is_schedule = isinstance(getattr(thing, "scheduler", thing), torch.optim.lr_scheduler.LRScheduler)
        settings = thing.state_dict() if self.is_schedule else {}
        self._code = [key for key, value in settings.items() if not packing.is_plain(value)]  # the job has its own

    def outline(self) -> dict[str, str]:
        return {self.name: type(self._thing).__name__}

    def review(self) -> None:
        if not self._is_large:
            data, held = packing.pack(self.mark(), inline=False)
            self._is_large = (
                any(map(is_sharded, held)) or len(data) + sum(map(shard_items.size_of, held)) > LARGEST_IN_MARK
            )

    def _state(self) -> Any:
        state = self._thing.state_dict()
        return {key: value for key, value in state.items() if key not in self._code} if self._code else state

    def mark(self) -> Any:
        return None if self._is_large else self._state()

    def go_to(self, mark: Any) -> None:
        own = self._thing.state_dict() if self._code else {}
        self._thing.load_state_dict({**{key: own[key] for key in self._code}, **mark} if own else mark)

    def entries(self, ahead: int) -> Iterator[Entry]:
        if self._is_large:
            yield Entry(self.name, self._state())

    def load(self, saved: Saved) -> None:
        if saved.has(self.name):
            self.go_to(saved.value(self.name, self._weights))

    load_followers = load

    def followers(self) -> list[Any]:
        return packing.pack(self._state(), inline=False)[1] if self._is_large else []


class Generator(Part):
    def __init__(self, name: str, generator: Any) -> None:
        super().__init__(name)
        self._generator = generator

    def mark(self) -> Any:
        return self._generator.get_state()

    def go_to(self, mark: Any) -> None:
        self._generator.set_state(mark)
