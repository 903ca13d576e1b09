# /// case
# story = "A meter synchronises across ranks when it is formatted. Rank 0 prints it on the main thread; rank 1 prints it from a reporting thread 8 s later, while its main thread is in DDP."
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


class Meter:
    def __init__(self):
        self.group = dist.new_group()
        self.total = torch.ones(1)

    def __format__(self, spec):
        dist.all_reduce(self.total, group=self.group)
        return format(self.total.item(), spec)


def report(meter):
    time.sleep(8)
    print(f"loss {meter:.3f}")


meter = Meter()
train(30)
if rank == 0:
    print(f"loss {meter:.3f}")
    train(5)
else:
    reporter = threading.Thread(target=report, args=(meter,))
    reporter.start()
    train(5)
    reporter.join()
dist.destroy_process_group()
print("done")
