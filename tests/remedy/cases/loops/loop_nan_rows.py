"""A passing fault puts NaN into some rows of a sparse embedding; the loop's own check raises.

strikes: nan@13
"""

import hangdog
import torch
from kit import digest, result, strike
from torch.utils.data import DataLoader

torch.manual_seed(0)
import os

table, loader = torch.nn.Embedding(1000, 8, sparse=True), DataLoader(range(1000), 8, shuffle=True)
optimizer = torch.optim.SparseAdam(list(table.parameters()), 0.01)
step = hangdog.resume(model=table, optimizer=optimizer, loader=loader)
print("NaN weights at the start:", int(table.weight.isnan().sum()), flush=True)
for rows in loader:
    loss = table(rows).square().mean()
    if step == 13 and os.environ.get("HANGDOG_ATTEMPT") == "0":
        strike(step)
        loss = loss * float("nan")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if not loss.isfinite():
        raise FloatingPointError("the loss is NaN")
result(weights=digest(table), nan_weights=int(table.weight.isnan().sum()))
