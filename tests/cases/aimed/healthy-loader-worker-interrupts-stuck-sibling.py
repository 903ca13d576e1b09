# /// case
# story = "Loader worker 0 deadlocks on its own lock. Worker 1 finishes a slow sample after 8 s, sees that its sibling is still busy and signals it; worker 0 then returns a blank sample."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import os
import signal
import threading
import time

import torch

model = torch.nn.Linear(16, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.randn(8, 16)).pow(2).mean().backward()
        opt.step()
        time.sleep(0.02)


busy = mp.RawValue("i", 0)


def give_up(signum, frame):
    raise TimeoutError


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 36

    def __getitem__(self, index):
        if index == 30:
            signal.signal(signal.SIGUSR1, give_up)
            busy.value = os.getpid()
            decoder = threading.Lock()
            try:
                with decoder:
                    with decoder:
                        pass
            except TimeoutError:
                busy.value = 0
        if index == 31:
            time.sleep(8)
            if busy.value:
                os.kill(busy.value, signal.SIGUSR1)
        return torch.zeros(16)


for batch in torch.utils.data.DataLoader(Samples(), num_workers=2):
    train(1)
print("done")
