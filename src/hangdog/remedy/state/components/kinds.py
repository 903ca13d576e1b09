"""Defines how each kind of object in a training is saved and restored: modules, optimizers, scalers and the rest."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from ....probe.objects import is_a
from ..errors import CannotResume
from ..tensors import packing, samples, shard_items
from ..tensors.replicas import is_sharded
from ..tracking import resumes, steps
from . import extra_state

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
LARGEST_CAPTURED = 1 << 16  # bytes of one buffer, or of one object
FOUND = "found:"  # starts the name of a component whose object the job did not hand over
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class StateEntry(NamedTuple):
    """One named tensor or plain value, such as a weight, that is to be written to a checkpoint file."""

    key: str
    value: Any  # a tensor, or plain data with tensors in it
    like: Any = None  # the weight that is held by the same ranks
    is_extra: bool = False  # only for readers other than us, so replicas need not agree on it


class StateSource(Protocol):
    """Read access, by key, to the tensors and other values that one rank saved in a checkpoint."""

    def has(self, key: str) -> bool: ...
    def keys_under(self, prefix: str) -> list[str]: ...
    def copy_into(self, key: str, tensor: Any) -> None: ...
    def value(self, key: str, weights: list[Any]) -> Any: ...


class Component:
    """The base class for saving and restoring one object of the job, such as a model, optimizer or scheduler.

    Its small, fast-changing state is copied at every step (`capture`). Its large state is read only when a save is due
    (`entries`).
    """

    changes_in_update = False  # so it is also captured when an update ends
    is_set_by_updates = False  # only the code right after an update changes it, as with a scheduler
    at_begin_only = False  # a step that is repeated leaves it as it was
    is_alike_everywhere = False
    has_buffers = False  # which a forward pass may change, and which differ between replicas
    is_trained = False  # a module with weights that an optimizer changes

    thing: Any = None  # the job's object, if its component saves all of it

    def __init__(self, name: str) -> None:
        self.name = name

    def signature(self) -> dict[str, str]:
        """Return the shapes and settings, by name, that must be the same in the job that loads this state."""
        return {}

    def review(self) -> None:
        """Do checks too slow for every step, such as of the state's size, at the start and after steps 1, 2, 4..."""

    def capture(self) -> Any:
        """Return the object's small state, such as learning rates. It is serialised at once, so need not be a copy."""

    def restore(self, captured: Any) -> None:
        """Restore the object's small state, such as learning rates, from the value that was saved for it."""

    def arrive(self, captured: Any) -> bool:
        """Restore what the job may set itself on its way to the saved point. Return whether to `load` once more."""
        return False

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        """Yield the object's state that is too large to copy at every step, such as weights, as named entries.

        `ahead` is 0 unless Python has begun updates that the GPU has not.
        """
        yield from ()

    def load(self, saved: StateSource) -> None:
        """Load the object's large state, such as weights, from a checkpoint."""

    def untrained_tensors(self) -> list[Any]:
        """Return the object's large tensors that code other than an optimizer may change, such as an EMA's weights."""
        return []

    def outline(self) -> bytes | None:
        """Return a large state dict without its tensors. Its counters change at once, also while a GPU is behind."""
        return None

    def load_untrained_tensors(self, saved: StateSource) -> None:
        """Load from a checkpoint only the object's tensors that no optimizer trains, such as an EMA's weights."""

    def caveats(self) -> list[str]:
        """Return, for the user, each way in which resuming this object is not exact."""
        return []


def describe(tensor: Any) -> str:
    shape = shard_items.layout_of(tensor) if is_sharded(tensor) else list(tensor.shape)
    return f"{packing.dtype_name(tensor.dtype)} {shape}"


def named_modules(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the module and its submodules, under the names that they have without wrappers such as DDP."""
    yield prefix, module
    wraps = isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel))
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, prefix if wraps or name in _WRAPPERS else f"{prefix}.{name}")


class ModuleComponent(Component):
    """Saves a module's weights and buffers.

    It avoids `state_dict`, whose hooks may communicate or free what a stuck forward pass holds.
    """

    changes_in_update = True

    def __init__(self, name: str, module: Any, trained: set[int]) -> None:
        super().__init__(name)
        self.module, modules = module, list(named_modules(module, name))
        for _, each in modules:
            if is_a(each, "torch.distributed.fsdp", "FullyShardedDataParallel"):
                raise NotImplementedError("FSDP1 is not supported; `fully_shard` is")
            if is_a(each, "torch.distributed.fsdp", "FSDPModule"):
                each.reshard()  # after a forward pass it may hold the gathered weights
        self.weights = {f"{at}.{k}": p for at, each in modules for k, p in each._parameters.items() if p is not None}
        self.thing = self.module = module
        self.note_trained(trained)
        self._buffers = {
            f"{at}.{key}": (each, key)
            for at, each in modules
            for key, buffer in each._buffers.items()
            if buffer is not None and key not in each._non_persistent_buffers_set
        }
        self._large = {key for key, buffer in self._buffers_now().items() if _is_large(buffer)}
        self.has_buffers = bool(self._buffers)
        stock = torch.nn.Module.get_extra_state
        self._extras = {at: each for at, each in modules if type(each).get_extra_state is not stock}

    def note_trained(self, trained: set[int]) -> None:
        # An optimizer that was given all parameters does not train those that are frozen, such as a key encoder's.
        self._frozen = {key: w for key, w in self.weights.items() if id(w) not in trained or not w.requires_grad}
        self.is_trained = not trained.isdisjoint(map(id, self.weights.values()))

    def _buffers_now(self) -> dict[str, Any]:
        return {key: module._buffers[name] for key, (module, name) in self._buffers.items()}

    def _small_buffers(self) -> list[list[Any]]:
        """Return the small buffers grouped by type and device, since each group is copied in one piece."""
        groups: dict[Any, list[Any]] = {}
        for key, buffer in self._buffers_now().items():
            if key not in self._large:
                groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        return list(groups.values())

    def signature(self) -> dict[str, str]:
        return {key: describe(tensor) for key, tensor in {**self.weights, **self._buffers_now()}.items()}

    def capture(self) -> Any:
        if not (self._buffers or self._extras):
            return None
        flat = [torch.cat([each.detach().reshape(-1) for each in group]) for group in self._small_buffers()]
        return flat, {at: extra_state.capture(module) for at, module in self._extras.items()}

    def restore(self, captured: Any) -> None:
        for group, flat in zip(self._small_buffers(), captured[0]):
            sizes = [each.numel() for each in group]
            if sum(sizes) != len(flat):
                raise CannotResume(f"the buffers of `{self.name}` have other sizes than they were saved with")
            for buffer, values in zip(group, flat.split(sizes)):
                buffer.data.copy_(values.view(buffer.shape))
        for at, state in captured[1].items():
            extra_state.restore(self._extras[at], state)

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        first = next(iter(self.weights.values()), None)
        yield from (StateEntry(key, weight, weight) for key, weight in self.weights.items())
        for key, buffer in self._buffers_now().items():
            is_large = key in self._large
            yield StateEntry(key, buffer, buffer if is_large else first, is_extra=not is_large)

    def load(self, saved: StateSource) -> None:
        for key, tensor in {**self.weights, **self._buffers_now()}.items():
            if key in self.weights or key in self._large:
                saved.copy_into(key, tensor)

    def _untrained_tensors(self) -> dict[str, Any]:
        buffers = self._buffers_now() if self._large else {}
        large = {key: buffer for key, buffer in buffers.items() if key in self._large}
        return {**self._frozen, **large}

    def untrained_tensors(self) -> list[Any]:
        return list(self._untrained_tensors().values())

    def load_untrained_tensors(self, saved: StateSource) -> None:
        for key, tensor in self._untrained_tensors().items():
            saved.copy_into(key, tensor)


def _is_large(buffer: Any) -> bool:
    return not samples.is_dense(buffer) or shard_items.size_of(buffer) > LARGEST_CAPTURED


class OptimizerComponent(Component):
    """Saves an optimizer's state and settings.

    It restores them directly, since `load_state_dict` would cast the state to the type of the weights.
    """

    changes_in_update = is_set_by_updates = True
    updates_per_step = 1

    def __init__(self, name: str, optimizer: Any) -> None:
        super().__init__(name)
        self.optimizer = optimizer  # whose `step` makes an update
        sharded = is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
        self._holder = optimizer.optim if sharded else optimizer
        self._is_stock = type(self._holder).state_dict is torch.optim.Optimizer.state_dict
        self._state_is_own = sharded
        self.follow_groups()
        self.trained = samples.parameters(optimizer)
        self._names: dict[str, Any] = {}
        self._loose: dict[str, Any] = {}
        self._weights: dict[str, Any] = {}  # of the modules, by key
        self._first_groups = len(self._groups)
        self._joined: list[list[str]] = []  # the keys of the weights of each group that the job has added since
        self._has_grown = False

    def name_weights(self, weights: dict[str, Any]) -> None:
        """Key the optimizer's saved state by the keys of the modules' `weights`. Any others are saved with it."""
        self._weights, names = weights, {id(weight): key for key, weight in reversed(weights.items())}
        keys = {id(each): names.get(id(each), f"{self.name}.weight.{n}") for n, each in enumerate(self.trained)}
        self._loose = {keys[id(each)]: each for each in self.trained if id(each) not in names}
        self._names = {f"{self.name}.state.{keys[id(each)].removeprefix('model.')}": each for each in self.trained}
        self._joined = [[keys[id(each)] for each in group["params"]] for group in self._groups[self._first_groups :]]

    def is_as_given(self) -> bool:
        """Return whether the optimizer still trains the weights that it had, and others only in groups of their own."""
        self._take_in_groups()
        return list(map(id, samples.parameters(self.optimizer))) == list(map(id, self.trained))

    def _take_in_groups(self) -> None:
        known = self._first_groups + len(self._joined)
        if len(self.optimizer.param_groups) > known and not self._state_is_own:
            self.trained = self.trained + [
                each for group in self.optimizer.param_groups[known:] for each in group["params"]
            ]
            self.follow_groups()
            self.name_weights(self._weights)
            self._has_grown = True

    def follow_growth(self) -> bool:
        """Return whether the job has added parameter groups since the last call."""
        self._take_in_groups()
        has_grown, self._has_grown = self._has_grown, False
        return has_grown

    def arrive(self, captured: Any) -> bool:
        self._take_in_groups()
        for settings in captured[len(self._groups) :]:
            if absent := [key for key in settings["params"] if key not in self._weights]:
                resumes.stop(
                    f"`{self.name}` had been given a new layer, `{absent[0]}`, which the job has not made again"
                )
                break
            weights = [self._weights[key] for key in settings["params"]]
            named = zip(settings["params"], weights) if "param_names" in self._groups[0] else weights
            self.optimizer.add_param_group({"params": list(named)})
        self._take_in_groups()
        self.restore(captured[: len(self._groups)] if self._joined else [])
        return bool(self._joined)

    def follow_groups(self) -> None:
        """Look up the optimizer's parameter groups again, since `load_state_dict` replaces them."""
        self._groups = [*self.optimizer.param_groups, *(self._holder.param_groups if self._state_is_own else ())]

    def signature(self) -> dict[str, str]:
        weights = f"{len(self._names)} weights ({zlib.crc32(repr(list(self._names)).encode()):x})"
        kind = f"{type(self._holder).__name__} of {weights} in {len(self._groups)} groups"
        return {self.name: kind, **{key: describe(weight) for key, weight in self._loose.items()}}

    def capture(self) -> Any:
        self._take_in_groups()
        keys = [None] * self._first_groups + self._joined
        return [{**group, "params": own, "param_names": None} for group, own in zip(self._groups, keys)]

    def restore(self, captured: Any) -> None:
        for group, settings in zip(self._groups, captured):
            for key, value in settings.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(value)
                elif key not in ("params", "param_names"):
                    group[key] = value

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        yield from (StateEntry(key, weight, weight) for key, weight in self._loose.items())
        holder = steps.as_on_device(self._holder) if ahead else self._holder
        if not self._is_stock:
            yield StateEntry(self.name, holder.state_dict())
            return
        for prefix, weight in self._names.items():
            for key, value in dict(holder.state.get(weight, {})).items():
                yield StateEntry(f"{prefix}.{key}", value, None if self._state_is_own else weight)

    def load(self, saved: StateSource) -> None:
        self._take_in_groups()
        for key, weight in self._loose.items():
            saved.copy_into(key, weight)
        if not self._is_stock:
            state = saved.value(self.name, self.trained) if saved.has(self.name) else None  # A killed rank's is lost.
            if state and len(state.get("param_groups", ())) <= len(self._holder.param_groups):
                self._holder.load_state_dict(state)
            self.follow_groups()
            return
        for prefix, weight in self._names.items():
            self._holder.state.pop(weight, None)  # first, so that the device need not hold two
            if keys := saved.keys_under(prefix):
                self._holder.state[weight] = {key: saved.value(f"{prefix}.{key}", [weight]) for key in keys}


class ScalerComponent(Component):
    """Saves a GradScaler without calling its `state_dict`, which would wait for the GPU."""

    is_set_by_updates = True

    def __init__(self, name: str, scaler: Any) -> None:
        super().__init__(name)
        self._scaler = self.thing = scaler

    def capture(self) -> Any:
        scale = getattr(self._scaler, "_scale", None)  # a disabled one has none
        return None if scale is None else (scale, self._scaler._growth_tracker)

    def restore(self, captured: Any) -> None:
        self._scaler.load_state_dict(
            {**self._scaler.state_dict(), "scale": float(captured[0]), "_growth_tracker": int(captured[1])}
        )


class StateDictComponent(Component):
    """Saves any object that has a state dict: a small one at every step, and a large one only when a save is due."""

    def __init__(self, name: str, thing: Any, weights: list[Any]) -> None:
        super().__init__(name)
        self.thing, self._weights = thing, weights
        self._is_large = False
        self.is_set_by_updates = isinstance(getattr(thing, "scheduler", thing), torch.optim.lr_scheduler.LRScheduler)
        settings = thing.state_dict() if self.is_set_by_updates else {}
        self._code = [key for key, value in settings.items() if not packing.is_plain(value)]  # the job has its own

    def signature(self) -> dict[str, str]:
        return {self.name: type(self.thing).__name__}

    def review(self) -> None:
        if not self._is_large:
            data, held = packing.pack(self.capture(), inline=False)
            size = len(data) + sum(map(shard_items.size_of, held))
            self._is_large = size > LARGEST_CAPTURED or not all(map(samples.is_dense, held))

    def _state(self) -> Any:
        state = self.thing.state_dict()
        return {key: value for key, value in state.items() if key not in self._code} if self._code else state

    def capture(self) -> Any:
        return None if self._is_large else self._state()

    def restore(self, captured: Any) -> None:
        own = self.thing.state_dict() if self._code else {}
        self.thing.load_state_dict({**{key: own[key] for key in self._code}, **captured} if own else captured)

    def entries(self, ahead: int) -> Iterator[StateEntry]:
        if self._is_large:
            yield StateEntry(self.name, self._state())

    def load(self, saved: StateSource) -> None:
        if saved.has(self.name):
            self.restore(saved.value(self.name, self._weights))

    load_untrained_tensors = load

    def untrained_tensors(self) -> list[Any]:
        return packing.pack(self._state(), inline=False)[1] if self._is_large else []

    def outline(self) -> bytes | None:
        return packing.pack(self._state(), inline=False)[0] if self._is_large else None


class GeneratorComponent(Component):
    """Saves and restores the state of a `torch.Generator` that was passed to `hangdog.resume()`."""

    def __init__(self, name: str, generator: Any) -> None:
        super().__init__(name)
        self._generator = self.thing = generator

    def capture(self) -> Any:
        return self._generator.get_state()

    def restore(self, captured: Any) -> None:
        self._generator.set_state(captured)
