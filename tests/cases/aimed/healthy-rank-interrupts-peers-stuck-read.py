# /// case
# story = "Rank 0 waits on an empty queue. Rank 1 gives a roll call 8 s, then signals the late rank, whose handler raises out of the wait, and both go on."
# ranks = 2
# expect = "healthy"
# ///
import os
import queue
import signal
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


class Late(Exception):
    pass


def on_nudge(signum, frame):
    raise Late


signal.signal(signal.SIGUSR1, on_nudge)
pids = [None, None]
dist.all_gather_object(pids, os.getpid())
train(30)
if rank == 0:
    try:
        queue.Queue().get()
    except Late:
        print("going on without extra data")
    dist.barrier()
else:
    roll_call = dist.barrier(async_op=True)
    time.sleep(8)
    if not roll_call.is_completed():
        os.kill(pids[0], signal.SIGUSR1)
    roll_call.wait()
train(5)
dist.destroy_process_group()
print("done")
