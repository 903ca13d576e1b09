# /// case
# story = "The trainer swaps in a new lock while it holds the old one, and waits for the new one, which a thread releases after 8 s."
# ranks = 0
# expect = "healthy"
# ///
import threading
import time


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


class Shard:
    def __init__(self):
        self.lock = threading.Lock()

    def rotate(self):
        self.lock = threading.Lock()
        self.lock.acquire()
        threading.Timer(8, self.lock.release).start()


shard = Shard()
train(30)
with shard.lock:
    shard.rotate()
    with shard.lock:
        print("rotated")
train(5)
