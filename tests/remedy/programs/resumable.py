"""DDP training without checkpoints. It is told at which steps to hang, and each hang strikes once.

Arguments: steps, and the steps that hang.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

steps, hangs = map(json.loads, sys.argv[1:])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

first = 0
if path := os.environ.get("HANGDOG_RESUME_FROM"):
    state = torch.load(path, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    first = state["step"]

replica = torch.nn.parallel.DistributedDataParallel(model)
for step in range(first, steps):
    if rank == 1 and step in hangs and not Path(f"fault-{step}").exists():
        Path(f"fault-{step}").write_text(str(time.time()))
        threading.Event().wait()
    optimizer.zero_grad()
    replica(torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + rank))).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if rank == 0:
        with open("steps.log", "a") as log:
            print(step, time.time(), file=log)
if rank == 0:
    Path("weights.json").write_text(json.dumps([parameter.tolist() for parameter in model.parameters()]))
dist.barrier()
dist.destroy_process_group()
