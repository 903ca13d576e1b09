# /// case
# story = "Rank 1 chains its metric all-reduce on a torch Future and goes on to DDP, while rank 0 waits in that all-reduce. A timer completes the future after 8 s."
# ranks = 2
# expect = "healthy"
# ///
import threading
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


metrics = dist.new_group()


def reduce_later():
    scored = torch.futures.Future()
    reduced = scored.then(lambda done: dist.all_reduce(done.value(), group=metrics))
    threading.Timer(8, scored.set_result, [torch.ones(1)]).start()
    return reduced


train(30)
if rank == 0:
    dist.all_reduce(torch.ones(1), group=metrics)
    train(5)
else:
    reduced = reduce_later()
    train(5)
    reduced.wait()
time.sleep(0.2)
dist.destroy_process_group()
print("done")
