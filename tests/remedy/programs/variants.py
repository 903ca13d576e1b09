"""Training loops that do more to their weights, optimizers and checkpoints than take steps. Each then gets stuck."""

import copy
import os
import sys

import torch
from torch import nn
from training import hang, join


def setup(kind="SGD", **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    return model, getattr(torch.optim, kind)(model.parameters(), lr=0.05, **options)


def train(model, optimizer, steps, after=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 6)) - 3).square().mean().backward()
        optimizer.step()
        after()


def keep(**parts):
    torch.save({name: part.state_dict() for name, part in parts.items()}, "true.pt")


def swap(how, clip=False, back=False):
    model, optimizer = setup("Adam")
    average = copy.deepcopy(model)
    train(model, optimizer, 6, lambda: clip and model[0].weight.data.clamp_(-0.1, 0.1))
    keep(model=model)
    trained = copy.deepcopy(model)
    for source in [average, trained][: 1 + back]:
        for weight, other in zip(model.parameters(), source.parameters(), strict=True):
            if how == "copied":
                weight.data.copy_(other)
            elif how == "assigned":
                weight.data = other.data.clone()
            elif how == "interpolated":  # as a schedule-free optimizer's eval() does
                weight.data.lerp_(other, 0.1)
    if how == "halved":
        model.bfloat16()
    hang()


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            slow = self.state[weight].setdefault("slow", weight.data.clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


def wrapped(wrapper):
    model, optimizer = setup("AdamW")
    if wrapper == "accelerate":
        from accelerate import Accelerator

        model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    else:
        optimizer = Lookahead(optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 40)
    train(model, optimizer, 5, scheduler.step)
    keep(model=model, optimizer=optimizer, scheduler=scheduler)
    hang()


def accumulate():
    model, optimizer = setup()
    for batch in range(1, 15):
        model(torch.randn(8, 6)).square().mean().backward()
        if batch % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            keep(model=model)
    hang()


def two_optimizers(in_turn):
    """Both train the same weights: in turn, or the second after the first has gone."""
    model, first = setup()
    second = torch.optim.Adam(model.parameters())
    train(model, first, 4, lambda: in_turn and train(model, second, 1))
    if not in_turn:
        del first
        train(model, second, 3)
    keep(model=model)
    hang()


def resume(kind, saved, loaded, glance=False, age_s=0):
    """Takes ten steps and saves the parts `saved`. A new model and optimizer load the parts `loaded` and take three."""
    model, optimizer = setup(kind)
    train(model, optimizer, 10)
    parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 10}
    torch.save({name: parts[name] for name in saved}, "own.pt")
    os.utime("own.pt", (os.path.getmtime("own.pt") - age_s,) * 2)
    train(model, optimizer, 7)
    torch.save({"hangdog": 1, "step": 17, "model": model.state_dict()}, "earlier.pt")
    model, optimizer = setup(kind)
    del parts
    page = sys.modules["_hangdog.probe.page"]
    page.counters[sys.modules["_hangdog.probe.wire"].STEPS] = 0  # as in a new process
    state = torch.load("own.pt")
    if glance:
        torch.load("earlier.pt")
    for name in loaded:
        {"model": model, "optimizer": optimizer}[name].load_state_dict(state[name])
    train(model, optimizer, 3)
    hang()


def roll_back():
    model, optimizer = setup("Adam")
    train(model, optimizer, 4)
    state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, 5)
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    train(model, optimizer, 2)
    hang()


def save(what):
    model, optimizer = setup()
    train(model, optimizer, 4)
    if what == "safetensors":
        from safetensors.torch import save_file

        save_file(tensors=model.state_dict(), filename="own")
    elif what == "dcp":
        import torch.distributed.checkpoint as dcp

        dcp.save({"model": model.state_dict()}, checkpoint_id="own", no_dist=True)
    else:
        contents = {"state": {"net": model.state_dict()}, "module": model, "predictions": [model(torch.ones(9, 6))]}
        torch.save(contents[what], "own")
    train(model, optimizer, 1)
    hang()


def beside_ddp(rank, head, lags=False):
    """A head outside DDP, or one that DDP is told to ignore. It is `shared` if the job keeps it alike by itself."""
    join(rank, 2)
    torch.manual_seed(0 if head == "shared" else rank)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    ddp = nn.parallel.DistributedDataParallel
    if head == "ignored":
        ddp._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
        model = ddp(model)
    else:
        model[0] = ddp(model[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    train(model, optimizer, 3)
    model(torch.ones(6)).sum().backward()
    if not lags:
        optimizer.step()
    hang(rank)
