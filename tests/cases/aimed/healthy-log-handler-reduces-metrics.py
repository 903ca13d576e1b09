# /// case
# story = "A logging handler averages each metric across ranks. Rank 0 logs at once; on rank 1 an evaluation thread logs 8 s later, while its main thread is already in the next DDP step."
# ranks = 2
# expect = "healthy"
# ///
import logging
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


class Average(logging.Handler):
    def emit(self, record):
        dist.all_reduce(torch.tensor(record.args), group=metrics)


log = logging.getLogger("metrics")
log.addHandler(Average())


def evaluate(seconds):
    time.sleep(seconds)
    log.warning("accuracy %f", 0.9)


train(30)
if rank == 0:
    evaluate(0)
    train(5)
else:
    evaluator = threading.Thread(target=evaluate, args=(8,))
    evaluator.start()
    train(5)
    evaluator.join()
dist.destroy_process_group()
print("done")
