"""A training that can go on with another number of ranks, and that logs the samples from which it learns."""

import json
import os
from pathlib import Path

import torch
from resuming import enter
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from training import hang

import hangdog

SAMPLES, BATCH, EPOCHS = 48, 2, 2


def whole(model, optimizer):
    tensors = [each for weight in model.parameters() for each in (weight, *optimizer.state[weight].values())]
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in tensors]


def train(attempt, rank, world, wrap, stuck=None, sampler=True, **options):
    enter(attempt, rank, world, options)
    os.environ["HANGDOG_RUN"] = json.dumps([os.path.abspath("state"), "run", "job", False, True])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 1))
    if wrap == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (world,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if wrap == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * world)
    data = torch.arange(SAMPLES)
    order = DistributedSampler(data) if sampler else range(rank, SAMPLES, world)
    loader, taken = DataLoader(data, BATCH, sampler=order, num_workers=options.get("workers", 0)), []
    step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    Path(f"loaded-{rank}").write_text(json.dumps(whole(model, optimizer)))
    for epoch in range(EPOCHS):
        if sampler:
            order.set_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            if stuck == [step, "forward"]:
                hang(rank)
            model(batch[:, None] * torch.ones(3) / SAMPLES).square().mean().backward()
            optimizer.step()
            model.zero_grad()
            step += 1
            if stuck and stuck[0] == step:
                Path(f"saved-{rank}").write_text(json.dumps(whole(model, optimizer)))
            if stuck == [step, "logging"]:
                note(f"{step}-{rank}", epoch, batch)
                hang(rank)
            note(f"{step}-{rank}", epoch, batch)
            taken = [number, len(loader)]
    return taken


def note(name, epoch, batch):
    """A step that runs again learns nothing from its batch, so only its first run counts."""
    if not Path(f"first-{name.partition('-')[0]}").exists():
        os.write(os.open(f"samples-{name}", os.O_WRONLY | os.O_CREAT), json.dumps([epoch, batch.tolist()]).encode())
