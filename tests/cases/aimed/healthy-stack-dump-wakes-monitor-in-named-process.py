# /// case
# story = "The trainer names its process gloo_trainer for top. faulthandler dumps stacks into a pipe after 11 s without a step, and the monitor that reads them gives the trainer a fallback batch."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import faulthandler
import os
import queue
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


ctypes.CDLL(None).prctl(15, b"gloo_trainer", 0, 0, 0)  # PR_SET_NAME, as setproctitle does
batches = queue.Queue()
dumps, dumps_end = os.pipe()


def monitor():
    while os.read(dumps, 65536):
        batches.put("replayed batch")


threading.Thread(target=monitor, daemon=True).start()
for _ in range(30):
    faulthandler.dump_traceback_later(11, file=dumps_end)
    train(1)
print(batches.get())
faulthandler.cancel_dump_traceback_later()
train(5)
print("done")
