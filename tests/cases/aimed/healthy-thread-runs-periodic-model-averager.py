# /// case
# story = "Both ranks average an EMA model with torch's PeriodicModelAverager on a side group. Rank 1 does so from a thread that first spends 11 s on an export, while its main thread goes on to DDP."
# ranks = 2
# expect = "healthy"
# ///
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
ema = [torch.nn.Parameter(torch.randn(16))]
ema[0].grad = torch.zeros(16)  # the averager skips parameters that have none
averager = PeriodicModelAverager(period=2, process_group=dist.new_group(backend="gloo"))


def export_and_average():
    time.sleep(11)
    averager.average_parameters(ema)


for step in range(30):
    if step == 20 and dist.get_rank() == 0:
        averager.average_parameters(ema)
    elif step == 20:
        threading.Thread(target=export_and_average).start()
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    print(f"step {step}", flush=True)
dist.destroy_process_group()
