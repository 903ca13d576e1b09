# /// case
# story = "A child holds a record lock and waits for the trainer. A thread of the child reads that file after 8 s, which ends the lock."
# ranks = 0
# expect = "healthy"
# ///
import fcntl
import multiprocessing as mp
import threading
import time
from pathlib import Path


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


def audit():
    time.sleep(8)
    Path("index").read_bytes()


def serve(held, done):
    with open("index", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        threading.Thread(target=audit).start()
        held.set()
        done.wait()


train(30)
held, done = mp.Event(), mp.Event()
mp.Process(target=serve, args=(held, done)).start()
held.wait()
with open("index", "a") as file:
    fcntl.lockf(file, fcntl.LOCK_EX)
done.set()
train(5)
