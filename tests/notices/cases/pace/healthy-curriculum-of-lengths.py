# /// case
# story = "Sequences are cut to 16 tokens at first, and to 96 from step 300. A step then takes six times as long, all of it in one line of the model."
# ranks = 0
# notice = ""
# mostly = "compute"
# ///
import time

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)

    def forward(self, batch):
        time.sleep(0.02)
        time.sleep(0.0002 * batch["tokens"].shape[1] ** 1.5)
        return self.linear(batch["tokens"])


model = Tagger()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(420):
    tokens = torch.randn(4, 96, 8)[:, : 16 if step < 300 else 96]
    optimizer.zero_grad()
    model({"tokens": tokens}).square().mean().backward()
    optimizer.step()
