"""A new loader for each epoch, a count in a class attribute, and a buffer that no state dict holds.

strikes: exception@1.3 exception@2.0 exception@after1
"""

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader


class Tally:
    samples = 0


torch.manual_seed(0)
model = net()
model.register_buffer("scale", torch.ones(()), persistent=False)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
step = hangdog.resume(model=model, optimizer=optimizer)
for epoch in range(step // 8, 3):
    for i, batch in enumerate(DataLoader(data(seed=epoch), 8, shuffle=True)):
        strike(f"{epoch}.{i}")
        optimizer.zero_grad()
        (loss_of(model, batch) * model.scale).backward()
        optimizer.step()
        model.scale *= 0.9
        Tally.samples += len(batch[0])
    strike(f"after{epoch}")
result(weights=digest(model), samples=Tally.samples)
