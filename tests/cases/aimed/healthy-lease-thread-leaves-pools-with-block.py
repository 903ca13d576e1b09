# /// case
# story = "A thread keeps an evaluation pool for an 11 s lease, in a with block. Leaving the block ends the stuck worker, and the trainer sees the end of the pipe that it reads scores from."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import multiprocessing as mp
import os
import threading
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


scores, scores_end = os.pipe()


def evaluate():
    os.write(scores_end, b"0.71\n")
    threading.Event().wait()


def lease(pool):
    with pool:
        time.sleep(11)


pool = mp.Pool(1)
os.close(scores_end)
train(30)
pool.apply_async(evaluate)
threading.Thread(target=lease, args=(pool,)).start()
with open(scores) as lines:
    print("scores", lines.read().split())
train(5)
print("done")
