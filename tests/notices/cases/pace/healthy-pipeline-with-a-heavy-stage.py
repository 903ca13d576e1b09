# /// case
# story = "A hand-written pipeline of two stages. The second has the output layer and takes five times as long, so the first mostly waits."
# ranks = 2
# notice = ""
# ///
import time

import torch
import torch.distributed as dist
from torch import nn


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, inputs):
        time.sleep(0.15 if dist.get_rank() else 0.03)
        return self.linear(inputs)


dist.init_process_group("gloo")
stage = Stage(8, 8)
optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
for _ in range(140):
    optimizer.zero_grad()
    received = torch.zeros(4, 8)
    if dist.get_rank() == 0:
        outputs = stage(torch.randn(4, 8))
        dist.send(outputs.detach(), 1)
        dist.recv(received, 1)
        outputs.backward(received)
    else:
        dist.recv(received, 0)
        stage(received.requires_grad_()).square().mean().backward()
        dist.send(received.grad, 0)
    optimizer.step()
dist.destroy_process_group()
