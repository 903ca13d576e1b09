# /// case
# story = "Rank 0 calls the roll on a side group with the default time-out, and rank 1 never answers. The barrier has a limit of 8 s, after which rank 0 joins rank 1 in DDP."
# ranks = 2
# ///
import datetime

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
roll = dist.new_group(backend="gloo")
for step in range(30):
    if step == 20 and dist.get_rank() == 0:
        try:
            dist.barrier(roll, timeout=datetime.timedelta(seconds=8))
        except RuntimeError:
            print("somebody is late")
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
