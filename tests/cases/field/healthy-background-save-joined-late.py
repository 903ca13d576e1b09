# /// case
# story = "Rank 0 waits for its background save, whose thread is in a collective. Rank 1 is in the next all_reduce already, and its own saver joins after a slow write."
# ranks = 2
# expect = "healthy"
# ///
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
savers = dist.new_group(backend="gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def save():
    time.sleep(14 * dist.get_rank())
    dist.barrier(group=savers)


with ThreadPoolExecutor(1) as pool:
    for step in range(20):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        if step == 10:
            saving = pool.submit(save)
            if dist.get_rank() == 0:
                saving.result()
dist.destroy_process_group()
