# /// case
# story = "Rank 0 makes a best-effort all-reduce on a side group with the default time-out, and rank 1 never joins. The call's own AllreduceOptions has an 8 s limit, after which rank 0 joins rank 1 in DDP."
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


stats = dist.new_group()
train(30)
if rank == 0:
    options = dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=8)
    try:
        stats.allreduce([torch.ones(1)], options).wait()
    except RuntimeError:
        print("statistics skipped")
train(5)
dist.destroy_process_group()
print("done")
