# /// case
# story = "Both ranks export a sharded table with DTensor.full_tensor. Rank 1 does so from a thread that first waits 8 s for the disk, while its main thread goes on to a DDP step."
# ranks = 2
# expect = "healthy"
# ///
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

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


mesh = DeviceMesh.from_group(dist.new_group(), "cpu")
table = DTensor.from_local(torch.randn(4, 4), mesh, [Shard(0)])


def export(delay):
    time.sleep(delay)
    print(table.full_tensor().sum().item())


train(30)
if rank == 0:
    export(0)
    train(5)
else:
    exporter = threading.Thread(target=export, args=(8,))
    exporter.start()
    train(5)
    exporter.join()
dist.destroy_process_group()
print("done")
