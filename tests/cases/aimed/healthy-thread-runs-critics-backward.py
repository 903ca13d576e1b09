# /// case
# story = "A critic has its own DDP group. Rank 1 runs the critic's backward pass in a thread, 8 s late, and goes on to the policy's step; rank 0 waits in the critic's backward pass."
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


critic = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1), process_group=dist.new_group())


def update(loss):
    time.sleep(8)
    loss.backward()


train(30)
loss = critic(torch.randn(8, 16)).mean()
if rank == 0:
    loss.backward()
    train(5)
else:
    updater = threading.Thread(target=update, args=(loss,))
    updater.start()
    train(5)
    updater.join()
dist.destroy_process_group()
print("done")
