# /// case
# story = "Rank 0 alone computes a TorchMetrics metric, which gathers its state from all ranks."
# ranks = 2
# needs = ["torchmetrics"]
# causes = ["collective-mismatch"]
# blame_ranks = [0]
# fix_says = "sync_on_compute"
# must_say = ["metric"]
# ///
import time

import torch
import torch.distributed as dist
from torchmetrics import MeanMetric

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, mean = torch.optim.SGD(model.parameters(), lr=0.1), MeanMetric()
for step in range(1, 40):
    loss = model(torch.ones(4)).sum()
    loss.backward()
    optimizer.step()
    mean.update(loss.detach())
    time.sleep(0.02)
    if step % 20 == 0 and dist.get_rank() == 0:  # split
        open("onset", "w").close()
        print(mean.compute())
