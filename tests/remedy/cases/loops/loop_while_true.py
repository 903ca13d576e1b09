"""A `while True` that sets the rate, evaluates and keeps the best at its top, and accumulates with a batch held ahead.

strikes: exception@micro13 exception@eval10 exception@top10 exception@updated9 exception@logged12
"""

import math
import time

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike

torch.manual_seed(0)
inputs, targets = data(256).tensors


def get_batch():
    rows = torch.randint(256, (8,))
    return inputs[rows], targets[rows]


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.zeros(3)
    for k in range(3):
        strike(f"eval{iter_num}")
        losses[k] = loss_of(model, get_batch())
    model.train()
    return losses.mean()


model, best, log = net(), 1e9, open("log.txt", "w")
print("step loss", file=log)
optimizer = torch.optim.AdamW(model.parameters())
iter_num = hangdog.resume(model=model, optimizer=optimizer)
batch, began, local_iter_num = get_batch(), time.perf_counter(), 0
while True:
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * (1 + math.cos(iter_num / 10))
    if iter_num % 5 == 0:
        val = estimate_loss()
        print(iter_num, "val", float(val), file=log, flush=True)
        if val < best:
            best = val
            torch.save({"step": iter_num, "model": model.state_dict()}, "best.pt")
    strike(f"top{iter_num}")
    for micro in range(2):
        loss = loss_of(model, batch) / 2
        batch = get_batch()
        loss.backward()
        strike(f"micro{iter_num}")
    optimizer.step()
    strike(f"updated{iter_num}")
    optimizer.zero_grad()
    print(iter_num, loss.item(), file=log, flush=True)
    strike(f"logged{iter_num}")
    iter_num += 1
    if iter_num > 20:
        break
kept = torch.load("best.pt")
result(weights=digest(model), best=[kept["step"], digest(kept["model"])], log=open("log.txt").read())
