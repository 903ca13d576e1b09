# /// case
# story = "Rank 0 draws a figure after every step, which takes three times as long as the step."
# ranks = 2
# notice = ""
# ///
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Regressor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, inputs):
        time.sleep(0.04)
        return self.linear(inputs)


def draw(value):
    time.sleep(0.12)


dist.init_process_group("gloo")
model = DistributedDataParallel(Regressor(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(150):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    value = loss.item()
    if dist.get_rank() == 0:
        draw(value)
dist.destroy_process_group()
