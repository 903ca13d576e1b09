"""Labelled batches zipped with a counter and a cycle of unlabelled ones, and a third loader behind a generator.

strikes: exception@1.1 exception@1.6 exception@2.0 exception@after1.7
"""

import itertools

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader


def forever(loader):
    while True:
        yield from loader


torch.manual_seed(0)
model, loader = net(), DataLoader(data(), 8, shuffle=True)
unlabelled, extra = DataLoader(data(24, 1), 8, shuffle=True), DataLoader(data(40, 2), 8, shuffle=True)
optimizer, extras = torch.optim.Adam(model.parameters(), 0.01), forever(extra)
step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
for epoch in range(step // len(loader), 3):
    for i, batch, (x, _) in zip(range(100), loader, itertools.cycle(unlabelled)):
        strike(f"{epoch}.{i}")
        optimizer.zero_grad()
        (loss_of(model, batch) + model(x).square().mean() * i / 8 + loss_of(model, next(extras))).backward()
        optimizer.step()
        strike(f"after{epoch}.{i}")
result(weights=digest(model))
