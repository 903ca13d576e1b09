# /// case
# story = "The trainer holds the front buffer's lock, reverses the list of locks in place and takes the new front one by the same expression. A filler thread holds that one for 8 s through an ExitStack."
# ranks = 0
# expect = "healthy"
# ///
import contextlib
import threading
import time

import torch

torch.set_num_threads(1)
model = torch.nn.Linear(16, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.randn(8, 16)).pow(2).mean().backward()
        opt.step()
        time.sleep(0.02)


def fill(buffer, guards, begun):
    with contextlib.ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard)
        begun.set()
        time.sleep(8)
        buffer.normal_()


buffers = [torch.zeros(8, 16), torch.zeros(8, 16)]
locks = [threading.Lock(), threading.Lock()]
begun = threading.Event()
with locks[0]:
    train(30)
    threading.Thread(target=fill, args=(buffers[1], locks[1:], begun)).start()
    begun.wait()
    buffers.reverse()
    locks.reverse()
    with locks[0]:
        print("mean", buffers[0].mean().item())
train(5)
print("done")
