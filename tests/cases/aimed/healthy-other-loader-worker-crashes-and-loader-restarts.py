# /// case
# story = "One loader worker deadlocks. The other crashes after 8 s, the loader raises, and the loop makes a new one."
# ranks = 0
# expect = "healthy"
# ///
import os
import threading
import time

from torch.utils.data import DataLoader


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


class Samples:
    def __init__(self, flaky):
        self.flaky = flaky

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.flaky and index == 4:
            lock = threading.Lock()
            with lock:
                with lock:
                    pass
        if self.flaky and index == 5:
            time.sleep(8)
            os._exit(3)
        return index


train(30)
for flaky in (True, False):
    try:
        print(list(DataLoader(Samples(flaky), num_workers=2)))
    except RuntimeError:
        print("the loader broke")
train(5)
