"""Trains for 12 steps at the rate in config.json. It fails once at each step in FAIL_AT, and prints where it begins."""

import json
import os
from pathlib import Path

import torch

import hangdog

config = {"lr": 0.1, **(json.loads(Path("config.json").read_text()) if os.path.exists("config.json") else {})}
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
loader = torch.utils.data.DataLoader(torch.rand(4, 2) + int(os.environ.get("DATA", "0")), shuffle=True)
step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
print("begins at", step, flush=True)
for _ in range(step // 4, 3):
    for batch in loader:
        if str(step) in os.environ.get("FAIL_AT", "").split() and not os.path.exists(f"failed-{step}"):
            Path(f"failed-{step}").touch()
            raise RuntimeError("bad batch")
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
        step += 1
Path("weights.json").write_text(json.dumps([each.tolist() for each in model.parameters()]))
