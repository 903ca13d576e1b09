"""A training on a GPU, with Python ahead of it. At one step it can stick, fail or be killed."""

import ctypes
import datetime
import os
import random
import signal
import sys
import threading
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import hangdog

CYCLES_PER_MS = 2 * 10**6
FOR_GOOD_MS = 600_000


class Fp8Linear(nn.Linear):
    """Keeps FP8 scales the way Transformer Engine's layers do, and waits for the GPU to give them."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.fp8_meta = {}

    def init_fp8_meta_tensors(self):
        scaling = types.SimpleNamespace(scale=torch.ones(3, device="cuda"), amax_history=torch.ones(4, 3).cuda())
        self.fp8_meta["scaling_fwd"] = scaling

    def forward(self, x):
        if not self.fp8_meta:
            self.init_fp8_meta_tensors()
        scale = self.fp8_meta["scaling_fwd"].scale
        return super().forward(x) * scale.mul_(1.1).mean()

    def get_extra_state(self):
        torch.cuda.synchronize()


class WaitingState(nn.Identity):
    def get_extra_state(self):
        torch.cuda.synchronize()

    def set_extra_state(self, state):
        pass


class Rebinding(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["mean"] = 0.9 * self.state[weight].get("mean", 0) + weight.grad
            weight.sub_(self.state[weight]["mean"], alpha=0.01)


class Average:
    """An EMA that is too large for a capture, and counts its updates on the host."""

    def __init__(self):
        self.state = {"count": 0, "mean": torch.zeros(1 << 15, device="cuda")}

    def update(self, weight):
        self.state["count"] += 1
        self.state["mean"].lerp_(weight.detach().mean(), 1 / self.state["count"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def transformer_engine_layer():
    name = "transformer_engine.pytorch.module.base"
    base = type("TransformerEngineBaseModule", (Fp8Linear,), {"__module__": name})
    sys.modules[name] = types.SimpleNamespace(TransformerEngineBaseModule=base)
    return base(6, 6)


def build(wrap, extra):
    torch.manual_seed(0)
    last = {"fp8": transformer_engine_layer, "waiting": WaitingState, None: nn.Identity}[extra]()
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 6), last).cuda()
    if wrap in ("fsdp", "offload"):
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        fully_shard(model, **({"offload_policy": CPUOffloadPolicy()} if wrap == "offload" else {}))
    elif wrap:
        model = nn.parallel.DistributedDataParallel(model)
    return nn.Sequential(model, nn.Linear(6, 6).cuda().requires_grad_(False)) if wrap == "head" else model


def optimizers_of(model, kind):
    weights = [each for each in model.parameters() if each.requires_grad]
    if kind == "two":
        return [torch.optim.AdamW(weights[:2], 0.01), torch.optim.NAdam(weights[2:], 0.01)]
    return [
        Rebinding(weights, 0.01) if kind == "rebinding" else torch.optim.AdamW(weights, 0.01, fused=kind == "fused")
    ]


def enter(attempt, rank, world, options):
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"), TORCHELASTIC_RESTART_COUNT=attempt)
    os.environ.update(HANGDOG_SNAPSHOT_EVERY=str(options.get("snapshot_every", "")), **options.get("variables", {}))
    torch.cuda.set_device(options.get("gpu", rank))
    if world > 1:
        timeout = datetime.timedelta(seconds=options.get("timeout_s", 600))
        dist.init_process_group("nccl", f"file://{os.getcwd()}/{attempt}", timeout, world, rank)


def fail(fault, rank):
    Path(f"stuck-{rank}").touch()
    if fault == "kernel":
        torch.cuda._sleep(FOR_GOOD_MS * CYCLES_PER_MS)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        threading.Event().wait()


def calls():
    """Return the stand-in's count of each CUDA call since it was last asked."""
    counts = ctypes.CDLL("libcuda.so.1").standin_counts
    counts.restype = ctypes.c_char_p
    return {name: int(number) for number, name in (line.split(" ", 1) for line in counts().decode().splitlines())}


def train(attempt, rank=0, world=1, wrap=None, steps=12, at=None, fault=None, gpu_ms=0, **options):
    """`at` is the number of steps that Python has finished when the fault comes."""
    enter(attempt, rank, world, options)
    model = build(wrap, options.get("extra"))
    optimizers = optimizers_of(model, options.get("optimizer"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
    scaler = torch.amp.GradScaler(init_scale=256, growth_interval=3, enabled=options.get("scaled", False))
    torch.manual_seed(rank), random.seed(rank)
    loader = DataLoader(torch.randn(4 * steps, 6), 4, shuffle=True, pin_memory=True)
    average = Average() if options.get("averaged") else None
    objects = {"scheduler": scheduler, "scaler": scaler, "average": average}
    first = hangdog.resume(model=model, optimizer=optimizers, loader=loader, **objects)
    counted, total = [calls()], torch.zeros((), device="cuda") if options.get("summed") else None
    for step, batch in enumerate(loader, first):
        if step == options.get("slow_from"):
            torch.cuda.synchronize()
        if step == at:
            fail(fault, rank)
        if step >= options.get("slow_from", 0):
            torch.cuda._sleep(gpu_ms * CYCLES_PER_MS)
        scaler.scale(loss := model(batch.cuda(non_blocking=True)).square().mean()).backward()
        if total is not None:
            total += loss.detach()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        model.zero_grad()
        if average:
            average.update(next(model.parameters()))
        counted.append(calls())
        Path(f"passed-{rank}-{step + 1}").touch()
    held = [*model.parameters(), *model.buffers(), *([average.state["mean"][:4]] if average else ())]
    end = [[getattr(each, "_local_tensor", each).tolist() for each in held], scaler.get_scale()]
    end.append(None if total is None else total.item())
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()
    return {"first": first, "end": end, "calls": counted}


def outlive_an_error(**options):
    try:
        train(**options)
    except RuntimeError:
        Path(f"failed-{options['rank']}").touch()
        threading.Event().wait()


def capture():
    """Capture a step after three of warm-up, and return the calls in the capture and the weights after replays."""
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"))
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).cuda(), torch.randn(4, 6).cuda()
    optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(range(9))
    hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    batches, graph = iter(loader), torch.cuda.CUDAGraph()

    def step():
        next(batches)
        optimizer.zero_grad()
        model(inputs).pow(3).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        step(), step(), step()
    with torch.cuda.graph(graph):
        calls()
        step()
        counted = calls()
    for _ in batches:
        graph.replay()
    return counted, [each.tolist() for each in model.parameters()]


def elsewhere():
    """Train on the second GPU without selecting it, and return the GPUs that have a context."""
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"))
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).to("cuda:1")
    optimizer, loader = torch.optim.SGD(model.parameters(), foreach=False), DataLoader(torch.randn(12, 6), 4)
    hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    for batch in loader:
        model(batch.to("cuda:1")).sum().backward()
        optimizer.step()
    return [name for name in calls() if name.startswith("context")]
