# /// case
# story = "A sampler yields keys that are looked up in a catalogue as they are sent to the loader worker. One look-up takes 8 s, during which the worker is idle and the trainer waits for it."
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


class Key:
    def __init__(self, position):
        self.position = position

    def __reduce__(self):
        time.sleep(8 if self.position == 30 else 0)
        return int, (self.position,)


data = torch.utils.data.TensorDataset(torch.randn(35, 16))
keys = [Key(position) for position in range(35)]
for batch in torch.utils.data.DataLoader(data, sampler=keys, num_workers=1):
    train(1)
print("done")
