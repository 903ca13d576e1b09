# /// case
# story = "Rank 0 broadcasts on a sub-group and goes on to a barrier. Rank 1 is slow to receive, and rank 2 waits."
# ranks = 3
# ///
import os
import time

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], lr=0.01)
members = dist.new_group([0, 1, 2])
for step in range(3):
    optimizer.step()
    if rank == 1 and step == 1:
        time.sleep(20)
    plan = [{"step": step}]
    dist.broadcast_object_list(plan, src=0, group=members)
    assert plan == [{"step": step}]
    dist.barrier()
dist.destroy_process_group()
