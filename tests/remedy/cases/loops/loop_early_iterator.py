"""An iterator that is made before the call and renewed when it ends, and a scheduler that is made after the call.

strikes: exception@5 exception@8 exception@19 exception@after15
"""

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader

torch.manual_seed(0)
model, loader = net(), DataLoader(data(), 8, shuffle=True)
optimizer, batches = torch.optim.Adam(model.parameters(), 0.01), iter(loader)
first = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
for _ in range(30 - first):
    try:
        batch = next(batches)
    except StopIteration:
        batches = iter(loader)
        batch = next(batches)
    strike(scheduler.last_epoch)
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()
    strike(f"after{scheduler.last_epoch}")
    scheduler.step()
result(weights=digest(model))
