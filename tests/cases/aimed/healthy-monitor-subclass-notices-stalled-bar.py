# /// case
# story = "The job extends tqdm's monitor thread to look for stalled bars on its rounds. The feed dries up, and the round after 11 s puts a fallback batch on the trainer's queue."
# ranks = 0
# needs = ["tqdm"]
# expect = "healthy"
# ///
import queue
import sys
import time

from tqdm import TMonitor, tqdm

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", file=sys.__stdout__, flush=True)
        time.sleep(0.02)

batches = queue.Queue()


class StallMonitor(TMonitor):
    def get_instances(self):
        bars = super().get_instances()
        if any(time.time() - bar.last_print_t > 5 for bar in bars):
            batches.put("replayed")
        return bars


train(30)
tqdm.monitor = StallMonitor(tqdm, 11)
for index in range(4):
    batches.put(index)
for _ in tqdm(range(5), miniters=1):
    batches.get()
    train(1)
