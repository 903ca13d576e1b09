# /// case
# story = "A loader worker returns lazy samples that are read when they are pickled. One read takes 8 s in the queue's feeder thread, while the worker itself is idle."
# ranks = 0
# expect = "healthy"
# ///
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


class Lazy:
    def __init__(self, index):
        self.index = index

    def __reduce__(self):
        time.sleep(8 if self.index == 30 else 0)
        return list, ([float(self.index)] * 16,)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 35

    def __getitem__(self, index):
        return Lazy(index)


for batch in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=1):
    train(1)
print("done")
