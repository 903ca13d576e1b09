# /// case
# story = "Rank 1 destroys its group at once, while rank 0 takes a long time to save."
# ranks = 2
# ///
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
model = DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(5):
    model(torch.randn(8, 64, device=device)).sum().backward()
    optimizer.step()
if rank == 0:
    time.sleep(20)
dist.destroy_process_group()
