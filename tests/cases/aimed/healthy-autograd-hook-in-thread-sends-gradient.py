# /// case
# story = "In a two-stage pipeline, a tensor hook sends the gradient upstream. Rank 1 calls torch.autograd.grad in a thread after 8 s while its main thread is in a barrier, and rank 0 waits in recv."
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


pipeline = dist.new_group()


def forward():
    activation = torch.randn(4, requires_grad=True)
    activation.register_hook(lambda grad: dist.send(grad.contiguous(), 0, group=pipeline))
    return activation.pow(2).sum(), activation


def differentiate(loss, activation):
    time.sleep(8)
    torch.autograd.grad(loss, activation)


train(30)
if rank == 0:
    dist.recv(torch.empty(4), 1, group=pipeline)
    dist.barrier()
else:
    stage = threading.Thread(target=differentiate, args=forward())
    stage.start()
    dist.barrier()
    stage.join()
train(5)
dist.destroy_process_group()
print("done")
