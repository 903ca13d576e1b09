# /// case
# story = "The trainer adopts orphans, as a container's first process does. Its evaluator exits abruptly, and the evaluator's idle loader worker keeps the result pipe open until its next check of its parent, 12 s later."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import os
import time

import torch

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL = 12  # fewer wake-ups
train(30)
results, results_end = os.pipe()
if os.fork() == 0:
    loader = torch.utils.data.DataLoader(range(8), num_workers=1, persistent_workers=True)
    os.write(results_end, f"score {sum(map(int, loader))}".encode())
    os._exit(0)
os.close(results_end)
with open(results) as report:
    print(report.read())
os.wait()
train(5)
print("done")
