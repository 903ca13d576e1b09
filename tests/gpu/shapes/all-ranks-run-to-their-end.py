# /// case
# story = "Rank 1 alone gathers once. Nothing synchronises, so both ranks queue all their steps, and wait at their exit."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# blame_ranks = [1]
# ///
import os
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
optimizer = torch.optim.SGD([torch.zeros(1, device="cuda", requires_grad=True)], lr=0.01)
x = torch.ones(64, device="cuda")
for step in range(30):
    if rank == 1 and step == 12:
        Path("onset").touch()
        dist.all_gather_into_tensor(torch.zeros(128, device="cuda"), x)  # blame
    dist.all_reduce(x)
    optimizer.step()
