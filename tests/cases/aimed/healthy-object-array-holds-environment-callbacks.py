# /// case
# story = "A vectorised environment keeps its per-slot callbacks in a numpy object array, so as to pick them with a mask. The stepping thread calls the finished slots after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import queue
import threading
import time

import numpy as np

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


episodes = queue.Queue()
on_done = np.full(4, episodes.put, dtype=object)


def step_all():
    time.sleep(11)
    finished = np.array([False, True, False, False])
    for callback in on_done[finished]:
        callback("episode")


train(30)
threading.Thread(target=step_all).start()
print(episodes.get())
train(5)
print("done")
