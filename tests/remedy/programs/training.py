"""Scenarios that train, keep the true state after each step, and then get stuck."""

import copy
import os
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import hangdog

STUCK_AFTER = 3


def hang(rank=0):
    Path(f"stuck-{rank}").touch()
    threading.Event().wait()


def join(rank, world):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=world)


def network(norm=False):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if norm else nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model


SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 3, 4]),
    "numpy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10)),
    "sequence": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    "chain": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)]),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
}


class HalfWay(torch.optim.AdamW):
    """Stops after changing one weight, in a way that its version counter does not show."""

    torn = False

    def step(self, closure=None):
        if self.torn:
            if closure:
                closure()
            self.param_groups[0]["params"][0].data.add_(1)
            hang()
        return super().step(closure)


class Opaque(nn.Module):
    def get_extra_state(self):
        return Path("not plain data")


class Gathers(nn.Module):
    def get_extra_state(self):
        return threading.Event().wait()


def wrapped(model, wrappers):
    for wrapper in wrappers:
        model = {
            "ddp": nn.parallel.DistributedDataParallel,
            "compile": lambda inner: torch.compile(inner, backend="eager"),
            "outer": nn.Sequential,
        }[wrapper](model)
    return model


def resume(path, model, optimizer):
    state = torch.load(path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def hide_store(wanted):
    if wanted:  # As under the MPI backend, which this build of torch lacks.
        dist.distributed_c10d._get_default_store = dist.Store


def train(
    stuck=None, rank=0, world=1, wrap=(), schedule="step", closure=False, split=False, extra=None, seed=0, **options
):
    """`stuck` is the place in the step after `STUCK_AFTER` at which this rank stops."""
    if world > 1:
        join(rank, world)
    torch.manual_seed(seed)
    model = plain = network(options.get("norm", False))
    average = copy.deepcopy(model)
    model = wrapped(model, wrap)
    hide_store(options.get("storeless"))
    trained = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    temperature = nn.Parameter(torch.ones(()))
    trained += [temperature] * options.get("loose", 0)
    torch.optim.AdamW(average.parameters())  # so that the steps of both HalfWay and its base class are hooked
    kind = torch.optim.SGD if options.get("sgd") else HalfWay
    optimizers = [kind(part, lr=0.1) for part in ([trained[:1], trained[1:]] if split else [trained])]
    optimizer, scheduler = optimizers[0], SCHEDULES[schedule](optimizers[0])
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2, enabled=options.get("scaled", False))
    take_step = torch.compile(optimizer.step, backend="eager") if "compile" in wrap else optimizer.step
    first = resume(options["resume"], plain, optimizer) if options.get("resume") else 0

    def reach(place):
        if place == stuck and step == first + STUCK_AFTER:
            if extra:
                plain[1].add_module("extra", globals()[extra]())
            if place == "swapped":
                plain.load_state_dict(average.state_dict())
            optimizer.torn = place == "update"
            if not optimizer.torn:
                hang(rank)

    def backward():
        for each in optimizers:
            each.zero_grad()
        loss = (model(torch.randn(8, 4) + rank) * temperature).square().mean()
        reach("forward")
        reach("swapped")
        scaler.scale(loss).backward()
        reach("backward")

    for step in range(first, first + STUCK_AFTER + 3):
        reach("update")
        if closure:
            take_step(closure=backward)
        else:
            backward()
            scaler.step(optimizer) if scaler.is_enabled() else take_step()
        reach("scheduler")
        for other in optimizers[1:]:
            other.step()
        scaler.update()
        scheduler.step()
        truth = {"model": plain, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        truth = {name: part.state_dict() for name, part in truth.items()}
        torch.save({**truth, "optimizers": [each.state_dict() for each in optimizers]}, f"true-{rank}-{step + 1}.pt")
    return [parameter.tolist() for parameter in plain.parameters()]


def resume_by_type(split=False, wrap=(), norm=False, without=None):
    """Hand over the objects of `train` under unusual names and in another order, and keep what was loaded."""
    os.environ["HANGDOG_RESUME_FROM"] = "rescued.pt"
    model = network(norm)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = [torch.optim.AdamW(part, lr=0.1) for part in ([trained[:1], trained[1:]] if split else [trained])]
    scheduler = SCHEDULES["step"](optimizers[0])
    objects = {"ema": copy.deepcopy(model), "opt": optimizers[::-1], "net": wrapped(model, wrap), "lr": scheduler}
    step = hangdog.resume(**{name: thing for name, thing in objects.items() if not without or name in ("opt", "lr")})
    loaded = {"model": model, "optimizer": optimizers[0], "scheduler": scheduler}
    torch.save({name: each.state_dict() for name, each in loaded.items()}, "loaded.pt")
    return step


def resume_linear():
    os.environ["HANGDOG_RESUME_FROM"] = "rescued.pt"
    model = nn.Linear(2, 1)
    return hangdog.resume(net=model, opt=torch.optim.Adam(model.parameters())), model.weight.tolist()


def two_models():
    models = [nn.Linear(2, 2), nn.Linear(2, 3)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for step in range(7):
        for model, optimizer, due in zip(models, optimizers, (True, step % 5 == 4), strict=True):
            model(torch.ones(2)).sum().backward()
            if due:
                optimizer.step()
    torch.save([model.state_dict() for model in models], "true.pt")
    hang()


def unusual_tensors(kind):
    from torch.testing._internal.two_tensor import TwoTensor

    torch.serialization.add_safe_globals([TwoTensor])
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Embedding(4, 2, sparse=True))
    optimizers = [torch.optim.SparseAdam(model[0].parameters())]
    if kind == "sparse optimizers":  # The momentum of a sparse gradient is sparse.
        optimizers.append(torch.optim.SGD(model[1].parameters(), lr=0.1, momentum=0.9))
    elif kind == "subclass":
        model.frozen = nn.Parameter(TwoTensor(torch.rand(2), torch.rand(2)), requires_grad=False)
    elif kind == "quantized":
        model.register_buffer("table", torch.quantize_per_tensor(torch.rand(4), 0.1, 3, torch.quint8))
    else:
        model.register_buffer("graph", torch.eye(3).to_sparse(layout=getattr(torch, f"sparse_{kind}")))
    for step in range(3):
        sum(table(torch.tensor([step])).sum() for table in model).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    states = {"optimizers": [each.state_dict() for each in optimizers]} if optimizers[1:] else {}
    torch.save({"model": model.state_dict(), "optimizer": optimizers[0].state_dict(), **states}, "true.pt")
    hang()


def sharded(scheme, rank):
    join(rank, 2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if scheme == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    elif scheme == "pipeline":
        model = nn.Linear(4, 4 + rank)
    elif scheme == "by hand":
        model = model[rank]
    elif scheme == "subgroup":
        model = nn.parallel.DistributedDataParallel(model, process_group=dist.new_subgroups(1)[0])
    if scheme == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        flat = [torch.zeros(20, requires_grad=True)]
        optimizer = torch.optim.Adam(flat if scheme == "flat" else model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    hang(rank)
