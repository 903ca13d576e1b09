"""A momentum encoder that the forward pass updates, batches in groups, and a best loss in a function's attribute.

strikes: exception@forward6 exception@start9 exception@forward7
"""

import copy
import itertools
import warnings

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader


def keep_best(loss):
    keep_best.best = min(loss, getattr(keep_best, "best", loss))


class Noise:
    def __init__(self):
        self.position = 0

    def next_batch(self):
        self.position += 1
        return self.position % 5 / 10


torch.manual_seed(0)
query, loader, noise = net(), DataLoader(data(), 8, shuffle=True), Noise()
key = copy.deepcopy(query).requires_grad_(False)
optimizer = torch.optim.SGD([*query.parameters(), *key.parameters()], 0.1)
step = hangdog.resume(model=query, optimizer=optimizer, loader=loader, noise=noise)
for epoch in range(step // 4, 3):
    batches = iter(loader)
    while group := list(itertools.islice(batches, 2)):
        strike(f"start{step}")
        for own, weight in zip(key.parameters(), query.parameters()):
            own.data = 0.5 * own.data + 0.5 * weight.data
        loss = sum(loss_of(query, (x, y + key(x) * noise.next_batch())) for x, y in group)
        warnings.warn(f"step {step}")
        strike(f"forward{step}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
    keep_best(epoch + loss.item())
result(weights=digest(query, key), best=keep_best.best)
