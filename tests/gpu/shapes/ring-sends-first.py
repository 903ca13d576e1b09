# /// case
# story = "Each rank of a ring sends more than a buffer holds before it receives."
# ranks = 3
# causes = ["collective-mismatch"]
# provable = true
# ///
import os
from pathlib import Path

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], lr=0.01)
for size in (16, 16, 1 << 22):
    optimizer.step()
    if size > 16:
        Path("onset").touch()
    arrived = torch.zeros(size, device=device)
    dist.send(torch.ones(size, device=device), (rank + 1) % world)  # blame
    dist.recv(arrived, (rank - 1) % world)
    arrived.sum().item()
