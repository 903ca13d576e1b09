"""Jobs with the habits of real ones under the Trainer, Lightning and Fabric. Each returns all that it has produced."""

import importlib
import json
import os
import sys
import zlib
from pathlib import Path

import torch
from resuming import enter, fail, waiting_for_a_killed_peer
from torch import nn
from torch.utils.data import DataLoader

import hangdog

BATCH, BATCHES, ACCUMULATED, EPOCHS = 2, 7, 2, 3  # An epoch has four steps, and its last is a short one.

TIMES = ("runtime", "per_second")

_strike = {}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, return_loss=True):
        return {"loss": (super().forward(x) - x.sum(1, keepdim=True)).square().mean()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(BATCH * (BATCHES + 1)))


def rows(count):
    return [{"x": row} for row in torch.randn(count, 4, generator=torch.Generator().manual_seed(count))]


def digest(*modules):
    return [zlib.crc32(each.numpy().tobytes()) for module in modules for each in module.state_dict().values()]


def append(name, line):
    with open(name, "a") as file:
        print(json.dumps(line), file=file)


def scalars_in(folder):
    """All that TensorBoard's files hold, with any repeats, but for times."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [event for path in Path(folder).rglob("events.*") for event in LegacyEventFileLoader(str(path)).Load()]
    values = [
        (event.step, value) for event in events for value in event.summary.value if value.HasField("simple_value")
    ]
    return sorted([step, each.tag, each.simple_value] for step, each in values if not each.tag.endswith(TIMES))


def reach(step, place):
    if _strike["stuck"] == [step, place]:
        fail(_strike["fault"], _strike["rank"], None)


def train(framework, attempt, stuck=None, rank=0, world=1, fault=None, is_followed=True, **options):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group is made already, through a file.
    enter(attempt, rank, world, options)
    if not is_followed:
        del os.environ["HANGDOG_STATE_DIR"]
    torch.manual_seed(0)

    _strike.update(stuck=stuck, fault=fault, rank=rank)
    job = fabric if framework == "fabric" else importlib.import_module(f"habits_{framework}").train
    with waiting_for_a_killed_peer(rank):
        produced = job(world, **options)
    if world > 1:
        torch.distributed.barrier()
    notes = sys.modules["_hangdog.probe.page"].notes
    resumes = [[each["step"], *each["differences"]] for each in notes.get("resumes", [])]
    logged = {path.name: path.read_text().splitlines() for path in Path().glob("*.jsonl")}
    return {"produced": {**produced, **logged}, "resumes": resumes, "failures": notes.get("failures", {})}


def fabric(world, **_):
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger
    from lightning.fabric.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    fabric, model = Fabric(accelerator="cpu", plugins=precision, loggers=CSVLogger(".")), Net()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))
    data = rows(BATCH * BATCHES)
    sampler = torch.utils.data.DistributedSampler(data, 1, 0)  # Fabric sets its epoch, by counting the passes.
    loader = fabric.setup_dataloaders(DataLoader(data, BATCH, sampler=sampler))
    step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    for _epoch in range(step // len(loader), EPOCHS):
        for batch in loader:
            reach(step, "forward")
            optimizer.zero_grad()
            fabric.backward(loss := model(batch["x"])["loss"])
            optimizer.step()
            step += 1
            fabric.log("loss", loss.item(), step)
            reach(step, "logged")
    fabric.logger.finalize("success")
    metrics = {str(path): path.read_text() for path in Path().rglob("metrics.csv")}
    return {"weights": digest(model), "scale": scaler.get_scale(), "metrics": metrics}
