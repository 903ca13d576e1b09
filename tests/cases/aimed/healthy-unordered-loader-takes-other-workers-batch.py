# /// case
# story = "With in_order=False, worker 0 waits for a label that the trainer publishes only after it sees sample 31. Worker 1 delivers that sample after 8 s."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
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


labelled = mp.Event()


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(torch.utils.data.get_worker_info().id, 36, 2):
            if index == 30:
                labelled.wait()
            if index == 31:
                time.sleep(8)
            yield index


for index in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=2, in_order=False):
    train(1)
    if index == 31:
        labelled.set()
print("done")
