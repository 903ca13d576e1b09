"""Functions for an epoch and its validation, with meters, an EMA, mixup and a prefetcher. Nothing is handed over.

strikes: exception@1.3 exception@2.0 exception@updated1.5 exception@valid1 exception@saved1
"""

import collections
import copy
import random

import numpy as np
import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader
from tqdm import tqdm

best = 1e9


class Meter:
    def __init__(self):
        self.total, self.count, self.window = 0.0, 0, collections.deque(maxlen=3)

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1
        self.window.append(value)


class Logger:
    def __init__(self):
        self.meters = collections.defaultdict(Meter)

    def log_every(self, batches):
        i = 0
        for batch in batches:
            yield batch
            i += 1
        self.meters["batches"].update(i)


class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.rng = data(), random.Random(5)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][0] + self.rng.random() / 10 + torch.rand(8) / 10, self.rows[index][1]


class Average:
    def __init__(self, model):
        self.module = copy.deepcopy(model).eval()

    def update(self, model):
        for own, weight in zip(self.module.parameters(), model.parameters()):
            own.data.lerp_(weight.data, 0.2)


def train(epoch, model, optimizer, loader, ema):
    logger, right = Logger(), torch.zeros(())
    model.train()
    for i, (x, y) in tqdm(enumerate(logger.log_every(loader))):
        strike(f"{epoch}.{i}")
        output = model(x * np.random.beta(5, 1))
        loss = (output - y).square().mean()
        loss.backward()
        if (i + 1) % 2 == 0:
            optimizer.step()
            strike(f"updated{epoch}.{i}")
            optimizer.zero_grad()
            ema.update(model)
        right += (output.sign() == y.sign()).sum()
        logger.meters["loss"].update(loss.item())
    return {name: (meter.total, list(meter.window)) for name, meter in logger.meters.items()}, int(right)


def main():
    global best
    torch.manual_seed(0)
    np.random.seed(0)
    model, loader, valid = net(), DataLoader(Jittered(), 8, shuffle=True), DataLoader(data(16, 1), 8)
    optimizer, ema, history = torch.optim.SGD(model.parameters(), 0.05, 0.9), Average(model), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = hangdog.resume()
    for epoch in range(step // len(loader), 4):
        stats = train(epoch, model, optimizer, loader, ema)
        val = 0
        for batch in valid:
            val += loss_of(ema.module, batch).item()
            strike(f"valid{epoch}")
        scheduler.step()
        history.append((stats, val))
        best = min(best, val)
        with open("summary.csv", "a") as file:
            print(epoch, val, file=file)
        strike(f"saved{epoch}")
    result(weights=digest(model, ema.module), history=history, best=best, summary=open("summary.csv").read())


main()
