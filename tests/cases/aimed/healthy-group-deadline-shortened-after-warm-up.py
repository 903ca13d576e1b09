# /// case
# story = "A side group is made with an hour's time-out, which is cut to 8 s after warm-up. Rank 0 then waits alone in a broadcast on it, catches the time-out and joins rank 1 in DDP."
# ranks = 2
# expect = "healthy"
# ///
import datetime
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.randn(8, 16)).pow(2).mean().backward()
        opt.step()
        time.sleep(0.02)


side = dist.new_group(timeout=datetime.timedelta(hours=1))
train(30)
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=8), side)
if rank == 0:
    try:
        dist.broadcast(torch.zeros(1), src=1, group=side)
    except RuntimeError:
        print("no new settings")
train(5)
dist.destroy_process_group()
print("done")
