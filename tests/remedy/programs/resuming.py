"""A loop that calls `hangdog.resume()`, in many forms. It can get stuck at a step and a place."""

import contextlib
import copy
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from training import hang

import hangdog

PER_EPOCH, STEPS = 4, 10


class Noisy(Dataset):
    def __len__(self):
        return 4 * PER_EPOCH

    def __getitem__(self, index):
        return torch.full((6,), index + random.random() + np.random.rand()) / 10 + torch.rand(6)


class Plain(Noisy):
    def __getitem__(self, index):
        return torch.arange(6.0).sin() * index / 10


class Twice(Noisy):
    def __len__(self):
        return 8 * PER_EPOCH


class Stream(IterableDataset):
    def __init__(self, shuffler=lambda: random.Random(int(torch.randint(1000, ())))):
        self.shuffler = shuffler

    def __iter__(self):
        return (Plain()[index] for index in self.shuffler().sample(range(100), 4 * PER_EPOCH))


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(), 2, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "seeded": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2),
    "plain workers": lambda: DataLoader(Plain(), 2, shuffle=True, num_workers=1, prefetch_factor=1),
    "persistent": lambda: DataLoader(Plain(), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "unseeded": lambda: DataLoader(Stream(random.Random), 2),
    "stateful": stateful,
    "distributed": lambda: DataLoader(data := Twice(), 2, sampler=DistributedSampler(data)),
    "longer": lambda: DataLoader(Noisy(), 1),
    "none": lambda: None,
}


class Average:
    """An EMA that is no module, and too large for a mark."""

    def __init__(self, model):
        self.state = {"count": 0, "weights": [each.detach().clone() for each in model.parameters()]}
        self.state["ballast"] = torch.zeros(1 << 15)

    def update_parameters(self, model):
        self.state["count"] += 1
        for own, weight in zip(self.state["weights"], model.parameters(), strict=True):
            own.lerp_(weight.detach(), 1 / self.state["count"])

    def parameters(self):
        return self.state["weights"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def build(rank, world, wrap, width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 6))
    if wrap == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (model[0], model):
            fully_shard(part, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (world,)))
    if wrap in ("ddp", "zero", "head"):
        model = nn.parallel.DistributedDataParallel(model)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0 if "ONE_SEED" in os.environ else rank)
    return nn.Sequential(model, nn.Linear(6, 6)) if wrap == "head" else model


def optimizers_of(model, wrap, kind):
    if wrap == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)]
    weights = list(model.parameters())
    parts = [weights[:2], weights[2:]] if kind == "two" else [weights]
    return [(torch.optim.SGD if kind == "sgd" else torch.optim.AdamW)(part, lr=0.01) for part in parts]


def enter(attempt, rank, world, options):
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"), TORCHELASTIC_RESTART_COUNT=attempt)
    os.environ["HANGDOG_SNAPSHOT_EVERY"] = str(options.get("snapshot_every", 0))
    os.environ.update(options.get("variables", {}))
    if world > 1:
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/{attempt}", rank=rank, world_size=world)
    if "copies" in options:  # as often as the steps allow
        sys.modules["_hangdog.remedy.state.save.snapshot_plan"].LEAST_COPY_S = 0
    if "replay_s" in options:
        sys.modules["_hangdog.remedy.state.components.passes"].REPLAY_S = options["replay_s"]
    if "free_memory" in options:
        sys.modules["_hangdog.remedy.state.save.snapshot_room"]._free_memory = lambda: options["free_memory"]


def fail(fault, rank, model):
    if fault == "swap":
        model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()})
    elif fault == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))
    elif fault == "kill":
        Path(f"stuck-{rank}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    hang(rank)


def pause(rank, seconds, waits):
    time.sleep(seconds)
    while waits and not Path("go").exists():
        Path(f"waits-{rank}").touch()
        time.sleep(0.02)


@contextlib.contextmanager
def waiting_for_a_killed_peer(rank):
    try:
        yield
    except RuntimeError as error:
        if "Connection" not in str(error):
            raise
        hang(rank)


def train(attempt, stuck=None, rank=0, world=1, wrap=None, loader="shuffled", fault=None, **options):
    enter(attempt, rank, world, options)
    model, loader = build(rank, world, wrap, options.get("width", 5)), LOADERS[loader]()
    optimizers = optimizers_of(model, wrap, options.get("optimizer"))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.05, total_steps=STEPS + 1, cycle_momentum=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3, enabled=options.get("scaled", False))
    averages = {"module": torch.optim.swa_utils.AveragedModel, "object": Average}
    average = averages[options["average"]](model) if "average" in options else None
    if options.get("own_first"):
        load_own(model, optimizers[0])
    objects = {"scheduler": scheduler, "scaler": scaler, "average": average}
    first = step = hangdog.resume(model=model, optimizer=optimizers[: options.get("given")], loader=loader, **objects)

    def reach(place):
        if stuck == [step, place]:
            fail(fault, rank, model)
        pause(rank, options.get("pause_s", 0), waits=(step, place) == (options.get("wait_at"), "forward"))

    with waiting_for_a_killed_peer(rank):
        while step < STEPS:
            drawn = (torch.randn(2, 6) for _ in range(2 * (PER_EPOCH - step % PER_EPOCH)))
            for number, batch in enumerate(drawn if loader is None else loader, 1):
                reach("forward" if number % 2 else "accumulation")
                scaler.scale(model(batch).square().mean() * (float("nan") if fault == "nan" else 1)).backward()
                if number % 2:
                    continue
                reach("backward")
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    reach("updated")
                scaler.update()
                scheduler.step()
                model.zero_grad()
                if average:
                    average.update_parameters(model)
                step += 1
                Path(f"passed-{step}").touch()
                if step == options.get("whole_at"):
                    record_whole(model, optimizers[0])
                if step == options.get("own_at"):
                    torch.save(copy.deepcopy((model.state_dict(), optimizers[0].state_dict())), "own.pt")
                reach("logging")
                if step == STEPS:
                    break
            model.eval()
            reach("validation")
            torch.rand(3)
            model.train()
    held = [*model.parameters(), *(model.buffers() if not rank else ()), *(average.parameters() if average else ())]
    weights = [getattr(each, "_local_tensor", each).tolist() for each in held]
    return {"first": first, "end": [weights, scaler.get_scale(), torch.rand(1).item(), random.random()]}


def record_whole(model, optimizer):
    tensors = [
        *model.parameters(),
        *(each for weight in model.parameters() for each in optimizer.state[weight].values()),
    ]
    whole = [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in tensors]
    Path("whole.json").write_text(json.dumps(whole))


def load_own(model, optimizer):
    for thing, state in zip((model, optimizer), torch.load("own.pt"), strict=True):
        thing.load_state_dict(state)


def read_with_dcp(attempt, rank, world, wrap):
    """All weights and moments, whole, after loading them at this world size."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    enter(attempt, rank, world, {})
    model = build(rank, world, wrap, 5)
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    weights = {key: weights[key] for key, _ in model.named_parameters()}
    reader = hangdog.storage_reader(".")
    dcp.load({"model": weights, "optimizer": {"state": optimizer["state"]}}, storage_reader=reader)
    tensors = [*weights.values(), *(each for state in optimizer["state"].values() for each in state.values())]
    return reader.step, [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in tensors]
