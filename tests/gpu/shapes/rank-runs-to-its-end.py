# /// case
# story = "Rank 0 skips a backward pass and gathers the losses. Rank 1 queues all its steps, and waits at its exit."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# blame_ranks = [0]
# ///
import os
from pathlib import Path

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
for step in range(20):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 64, device=device)).square().mean()
    if rank == 0 and step == 10:
        Path("onset").touch()
        losses = torch.zeros(world, device=device)
        dist.all_gather_into_tensor(losses, loss.detach().view(1))  # blame
        print(losses.sum().item())
    loss.backward()
    optimizer.step()
