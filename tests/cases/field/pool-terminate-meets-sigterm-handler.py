# /// case
# story = "The trainer handles SIGTERM to save before pre-emption, and its forked scoring pool inherits the handler. Leaving the pool with a task in flight sends a SIGTERM that only sets a flag; the worker then waits for the task queue's lock, which terminate() keeps, and the parent joins it for ever. The cited report is of a task worker, not a trainer."
# source = "https://github.com/SpaceCowMedia/commander-spellbook-backend/pull/1204"
# fix_says = "SIG_DFL"
# ranks = 0
# expect = "hang"
# causes = ["exit-blocked", "fork-unsafe", "lock-cycle", "orphaned-lock"]
# ///
import multiprocessing as mp
import signal
import time

import torch
from torch import nn


class Preemption:
    def __init__(self):
        self.requested = False
        signal.signal(signal.SIGTERM, self.handle)  # blame

    def handle(self, signum, frame):
        self.requested = True


def dock(molecule):
    time.sleep(0.2)
    return sum(value * value for value in molecule)


def score_samples(model, wanted=6):
    with torch.no_grad():
        molecules = model(torch.randn(40, 4)).tolist()
    scores = []
    with mp.Pool(2) as pool:  # blame
        for score in pool.imap_unordered(dock, molecules):
            scores.append(score)
            if len(scores) == wanted:
                open("onset", "w").close()
                break  # blame
    return sum(scores) / len(scores)


def main():
    preemption = Preemption()
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 6))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, 301):
        loss = (model(torch.randn(16, 4)).norm(dim=1) - 1).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.04)
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
        if step % 60 == 0:
            print(f"step {step} docking score {score_samples(model):.3f}", flush=True)  # blame
        if preemption.requested:
            torch.save(model.state_dict(), "preempted.pt")
            break


if __name__ == "__main__":
    main()
