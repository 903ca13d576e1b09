"""Batches cut by hand from a permutation, an evaluation before each epoch, and the best weights kept in memory.

strikes: exception@1.3 exception@2.0 exception@3.5 exception@eval2
"""

import copy

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike

torch.manual_seed(0)
model, (x, y) = net(), data().tensors
optimizer, state = torch.optim.Adam(model.parameters(), 0.03), {"best": 1e9, "weights": None, "seen": set()}
hangdog.resume(model=model, optimizer=optimizer)
for epoch in range(5):
    model[2].p = 0.1 * epoch
    val = loss_of(model.eval(), data(seed=1).tensors).item()
    strike(f"eval{epoch}")
    if val < state["best"]:
        state.update(best=val, weights=copy.deepcopy(model.state_dict()))
        torch.save(model.state_dict(), "best.pt")
    model.train()
    for number, rows in enumerate(torch.randperm(64).split(8)):
        strike(f"{epoch}.{number}")
        optimizer.zero_grad()
        loss_of(model, (x[rows], y[rows])).backward()
        for each in [optimizer]:
            each.step()
        state["seen"].add(int(rows[0]))
result(weights=digest(model), best=[digest(state["weights"]), digest(torch.load("best.pt"))], seen=sorted(state["seen"]))
