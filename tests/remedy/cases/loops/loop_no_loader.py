"""No DataLoader: get_batch on a memmap, evaluation at the top of the loop, and the next batch fetched before backward.

strikes: exception@13
"""

import hangdog
import torch
from kit import digest, result, strike

torch.manual_seed(0)
import numpy as np

np.random.default_rng(0).integers(0, 50, 5000).astype("uint16").tofile("train.bin")


def get_batch():
    tokens = np.memmap("train.bin", "uint16", "r")
    rows = torch.stack([torch.from_numpy(tokens[i : i + 9].astype("int64")) for i in torch.randint(4990, (4,))])
    return rows[:, :-1], rows[:, 1:]


def loss_on(x, y):
    return torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 50))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
first = hangdog.resume(model=model, optimizer=optimizer)
x, y = get_batch()
for step in range(first, 30):
    if step % 10 == 0:
        model.eval()
        print(step, loss_on(*get_batch()).item())
        model.train()
    strike(step)
    loss = loss_on(x, y)
    x, y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
result(weights=digest(model))
