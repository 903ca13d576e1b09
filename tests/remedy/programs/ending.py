"""Trains for 12 steps. The argument says what happens at step 5 of a run that began at step 0."""

import os
import signal
import sys
import time

import torch

import hangdog

how = sys.argv[1]
if how == "term":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
model = torch.nn.Linear(2, 1)
optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(torch.ones(4, 2))
first = step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
print("begins at", step, flush=True)
for _ in range(step // 4, 3):
    for batch in loader:
        if (first, step) == (0, 5):
            if how == "raise":
                raise RuntimeError("bad batch")
            if how == "time limit":
                sys.exit(0)
            if how in ("term", "kill"):
                os.kill(os.getpid(), signal.SIGTERM if how == "term" else signal.SIGKILL)
                time.sleep(60)
        model(batch).sum().backward()
        optimizer.step()
        step += 1
