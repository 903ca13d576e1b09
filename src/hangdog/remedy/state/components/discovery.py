"""Finds the modules that a job's optimizers train, and tells whether this process holds the whole of them."""

from __future__ import annotations

import gc
from itertools import chain, compress, starmap, tee
from typing import Any

import torch

from ....probe.objects import is_a
from ..errors import CannotSave

_SHARDING = (
    ("torch.distributed.tensor", "DTensor"),
    ("torch.distributed._shard.sharded_tensor", "ShardedTensor"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed.optim", "ZeroRedundancyOptimizer"),
)
_SHARD_MARKS = {"tensor_model_parallel": "tensor parallelism", "ds_id": "DeepSpeed ZeRO"}  # set on parameters


def instances(*kinds: type) -> list[Any]:
    """Return every living object of these types, including their subclasses.

    It takes one native call: a thread that resumed while we held the list of all objects could fail on a tuple in it.
    """
    if gc.get_freeze_count():
        gc.unfreeze()
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    wanted = {id(kind) for base in kinds for kind in _family(base)}
    return list(compress(objects, map(wanted.__contains__, map(id, map(type, again)))))


def _family(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [base, *(kind for child in children for kind in _family(child))]


def refuse_shards(things: list[Any]) -> None:
    """Raise CannotSave if any of these modules, weights or optimizers is sharded across ranks."""
    for thing in things:
        scheme = next((name for module, name in _SHARDING if is_a(thing, module, name)), None)
        scheme = scheme or next((_SHARD_MARKS[m] for m in _SHARD_MARKS if vars(thing).get(m, False) is not False), None)
        if scheme:
            raise CannotSave(f"its state is sharded ({scheme}), and one file cannot hold it")


class TrainedModules:
    """Picks, from the given modules, the outermost ones that hold the trained weights."""

    def __init__(self, modules: list[Any], trained: list[Any], world: int) -> None:
        self._trained = {id(parameter): index for index, parameter in enumerate(trained)}
        built = [module for module in modules if "_modules" in vars(module) and not _is_the_compilers(module)]
        self._holds = {id(module): self._held_by(module) for module in built}
        self.holders = holders = [module for module in built if self._holds[id(module)]]
        replicated = [m for m in holders if isinstance(m, torch.nn.parallel.DistributedDataParallel)]
        roots = self._roots(holders, replicated)
        covered = {index for root in roots for index in self._holds[id(root)]}
        self.found = list(map(unwrap, roots))  # the outermost modules, without their wrappers
        self.loose = [parameter for index, parameter in enumerate(trained) if index not in covered]  # in no module
        self.outside_ddp = _outside_ddp([*(p for root in roots for p in root.parameters()), *self.loose], replicated)
        _refuse_parts(roots, replicated, world)
        if 2 * _size(self.loose) >= _size(trained):
            raise CannotSave("most of what the optimizer trains is in no nn.Module, as with flat or sharded copies")

    def _roots(self, holders: list[Any], replicated: list[Any]) -> list[Any]:
        """Return the fewest outermost modules that hold all trained weights, in the optimizers' order."""
        inner = {id(child) for module in holders for child in module.children()}
        roots = replicated + [module for module in holders if id(module) not in inner]
        roots.sort(key=lambda root: (-len(self._holds[id(root)]), root not in replicated, len(list(root.modules()))))
        covered: set[int] = set()
        chosen = []
        for root in roots:
            if not self._holds[id(root)] <= covered:
                covered |= self._holds[id(root)]
                chosen.append(root)
        return sorted(chosen, key=lambda root: min(self._holds[id(root)]))

    def _held_by(self, module: Any) -> set[int]:
        return {self._trained[id(p)] for p in torch.nn.Module.parameters(module) if id(p) in self._trained}


def _outside_ddp(parameters: list[Any], replicated: list[Any]) -> list[Any]:
    """Return the parameters that no DDP wrapper keeps equal on all ranks."""
    alike = {id(p) for d in replicated for name, p in d.module.named_parameters() if name not in d.parameters_to_ignore}
    return [parameter for parameter in parameters if id(parameter) not in alike]


def _refuse_parts(roots: list[Any], replicated: list[Any], world: int) -> None:
    refuse_shards([part for root in roots for part in (*root.modules(), *root.parameters())])
    if any(each.process_group.size() < world for each in replicated):
        raise CannotSave("DDP spans only some of the ranks, so the others hold other parts of the model")


def _size(parameters: list[Any]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _is_the_compilers(module: Any) -> bool:
    """Return whether torch.compile made this module.

    Such a module shares the job's weights, under names that say where the compiler found them.
    """
    if is_a(module, "torch._dynamo.output_graph", "FakeRootModule"):
        return True
    names = (*module._parameters, *module._modules)
    return isinstance(module, torch.fx.GraphModule) and any(name.startswith(("self_", "L_", "G_")) for name in names)


def unwrap(module: Any) -> Any:
    """Return the module without DDP, DataParallel or torch.compile around it."""
    if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        return unwrap(module.module)
    return unwrap(module._orig_mod) if is_a(module, "torch._dynamo.eval_frame", "OptimizedModule") else module
