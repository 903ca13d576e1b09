# /// case
# story = "A portable time limit, made with sys.setprofile, guards each fetch. A loader worker deadlocks, the hook raises out of the loader's second poll after 10 s, and the next epoch runs."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import contextlib
import multiprocessing as mp
import sys
import threading
import time

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

decoder = threading.Lock()


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def time_limit(seconds):
    end = time.monotonic() + seconds

    def check(frame, event, arg):
        if time.monotonic() > end:
            raise TooSlow

    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(None)


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        if (epoch, index) == (0, 100):
            decoder.acquire()
        with decoder:
            return torch.randn(4)


for epoch in range(2):
    batches = iter(torch.utils.data.DataLoader(Clips(), 4, num_workers=1))
    try:
        for _ in range(30):
            with time_limit(9.5):
                batch = next(batches)
            learn(batch)
    except TooSlow:
        for child in mp.active_children():
            child.terminate()
            child.join()
