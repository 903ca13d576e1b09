# /// case
# story = "Two ranks with short steps and a loader worker each. After 15 s, other programs take the one core that they use, and the steps take several times as long."
# ranks = 2
# notice = ""
# ///
import os
import subprocess
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
dist.init_process_group("gloo")
model = DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
began, others = time.monotonic(), []
for batch in DataLoader(torch.randn(100_000, 8), 4, num_workers=1):
    time.sleep(0.003)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    age = torch.tensor(time.monotonic() - began)
    dist.broadcast(age, 0)
    if age > 15 and not others:
        others = [subprocess.Popen(["timeout", "25", "sh", "-c", "while :; do :; done"]) for _ in range(5)]
    if age > 38:
        break
for other in others:
    other.wait()
dist.destroy_process_group()
