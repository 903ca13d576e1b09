# /// case
# story = "Nothing ever synchronises, so the ranks go on past a mismatch until their queues are full."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# blame_ranks = [0]
# launch_queue = 50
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
x = torch.ones(64, device=device)
for step in range(10_000):
    if rank == 0 and step == 10:
        Path("onset").touch()
        dist.all_gather_into_tensor(torch.zeros(64 * world, device=device), x)  # blame
    dist.all_reduce(x)
    x.div_(world)
    optimizer.step()
