"""Training on a GPU that gets stuck in a kernel. The kernel ends by itself."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import training

SPIN_CYCLES = 25 * 10**9  # about 13 s


def train(ahead=0, closure=False, fused=False, wait="item"):
    """The kernel comes after three steps. Python queues `ahead` more behind it before it waits."""
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 2), torch.nn.Flatten(), training.network())
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    inputs = torch.randn(8, 4, 2, 2, device="cuda")

    def backward():
        optimizer.zero_grad()
        if step == 3:
            torch.cuda._sleep(SPIN_CYCLES)
        model(inputs).square().mean().backward()

    torch.cuda._sleep(1)  # a kernel's first use loads it, which waits for the device
    for step in range(3 + ahead):
        if closure:
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        scheduler.step()
        if step == 2:
            save(model=model, optimizer=optimizer, scheduler=scheduler)
    if not ahead:
        torch.cuda._sleep(SPIN_CYCLES)
    Path("stuck").touch()
    {"item": inputs[0, 0, 0, 0].item, "cpu": inputs.cpu, "synchronize": torch.cuda.synchronize}[wait]()
    Path("freed").touch()
    time.sleep(60)


def simulate(ahead, stuck_in_update=False):
    """The same without a GPU: events that stop completing, and tensors put back to where the device would be."""
    main, fences = threading.get_ident(), iter([True] * (6 + stuck_in_update))

    class SeemsOnGpu(torch.nn.Parameter):
        device = property(lambda _: torch.device("cuda" if threading.get_ident() == main else "cpu"))

    def record_event():
        passed = next(fences, False)
        return SimpleNamespace(query=lambda: passed)

    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = lambda _: SimpleNamespace(record_event=record_event)
    model = training.network()
    optimizer = torch.optim.AdamW([SeemsOnGpu(torch.zeros(1)), *model.parameters()])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for step in range(3 + ahead):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        scheduler.step()
        if step == 2:
            save(model=model, optimizer=optimizer, scheduler=scheduler)
            moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
            on_device = [(tensor, tensor.clone()) for tensor in (*model.parameters(), *moments)]
    for tensor, then in on_device:
        tensor.data.copy_(then)
    training.hang()


def save(**parts):
    torch.save({name: part.state_dict() for name, part in parts.items()}, "true.pt")
