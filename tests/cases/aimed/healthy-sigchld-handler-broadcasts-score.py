# /// case
# story = "Rank 0 waits on a queue while its evaluator process runs for 8 s, and rank 1 waits in a broadcast. Rank 0's SIGCHLD handler broadcasts the score and puts it on the queue."
# ranks = 2
# expect = "healthy"
# ///
import multiprocessing as mp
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


scores = queue.SimpleQueue()
score = torch.zeros(1)


def on_child(signum, frame):
    score.fill_(0.9)
    dist.broadcast(score, src=0)
    scores.put(score.item())


train(30)
if rank == 0:
    signal.signal(signal.SIGCHLD, on_child)
    evaluator = mp.Process(target=time.sleep, args=(8,))
    evaluator.start()
    print(scores.get())
    evaluator.join()
else:
    dist.broadcast(score, src=0)
train(5)
dist.destroy_process_group()
print("done")
