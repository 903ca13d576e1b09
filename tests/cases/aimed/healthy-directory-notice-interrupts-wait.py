# /// case
# story = "The trainer waits on a queue whose feeder has run dry, and has asked the kernel for SIGUSR1 when a file appears in its inbox. A staging process writes one after 8 s, and the handler raises out of the wait."
# ranks = 0
# expect = "healthy"
# ///
import fcntl
import multiprocessing as mp
import os
import queue
import signal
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


class NewShard(Exception):
    pass


def on_notice(number, frame):
    raise NewShard


def stage(wanted):
    wanted.wait()
    time.sleep(8)
    torch.save(torch.randn(8, 16), "shard.tmp")
    os.rename("shard.tmp", "inbox/shard.pt")
    wanted.clear()
    finished.wait()


def consume():
    batches = queue.Queue()
    batches.put(30)
    train(batches.get())
    wanted.set()
    train(batches.get())


os.makedirs("inbox", exist_ok=True)
wanted, finished = mp.Event(), mp.Event()
stager = mp.Process(target=stage, args=(wanted,))
stager.start()
signal.signal(signal.SIGUSR1, on_notice)
inbox = os.open("inbox", os.O_RDONLY)
fcntl.fcntl(inbox, fcntl.F_SETSIG, signal.SIGUSR1)
fcntl.fcntl(inbox, fcntl.F_NOTIFY, fcntl.DN_CREATE)
try:
    consume()
except NewShard:
    print("new shard", torch.load("inbox/shard.pt").shape)
train(5)
finished.set()
stager.join()
print("done")
