# /// case
# story = "The trainer waits for any child. One is idle for good, and a thread starts another after 8 s."
# ranks = 0
# expect = "healthy"
# ///
import os
import threading
import time


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


def evaluate():
    time.sleep(8)
    os.posix_spawnp("true", ["true"], os.environ)
    time.sleep(1)


train(30)
reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    os.read(reader, 1)
    os._exit(0)
threading.Thread(target=evaluate).start()
os.wait()
os.close(writer)
train(5)
