# /// case
# story = "A scorer raises between `acquire` and `release`. The pool's next task waits for that lock, and the loop for it."
# ranks = 0
# causes = ["orphaned-lock"]
# must_not_say = ["wait for each other"]
# ///
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


class Scorer:
    def __init__(self):
        self.lock = threading.Lock()

    def score(self, reference):
        self.lock.acquire()  # blame
        length = len(reference)
        self.lock.release()
        return length


def reward(reference):
    try:
        return scorer.score(reference)
    except TypeError:
        Path("onset").touch()
        return 0


scorer, pool = Scorer(), ThreadPoolExecutor(2)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(40):
    rewards = list(pool.map(reward, ["a dog", None if step == 30 else "a cat", "a man"]))
    (model(torch.randn(4)) * sum(rewards)).sum().backward()
    optimizer.step()
