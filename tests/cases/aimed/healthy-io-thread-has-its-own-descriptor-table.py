# /// case
# story = "A throttled writer unshares its descriptor table, so that forked workers do not inherit its files, and waits 11 s on a timerfd. In the rest of the process that number is a pipe. The trainer joins the writer."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import os
import struct
import sys
import threading
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", file=sys.__stdout__, flush=True)
        time.sleep(0.02)

libc = ctypes.CDLL(None)
CLONE_FILES = 0x400
isolated = threading.Event()


def save():
    assert libc.unshare(CLONE_FILES) == 0
    slot = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(slot, 0, struct.pack("4q", 0, 0, 11, 0), None)
    isolated.set()
    os.read(slot, 8)
    with open("checkpoint.txt", "w") as file:
        file.write(str(weight))


train(30)
writer = threading.Thread(target=save)
writer.start()
isolated.wait()
scores, scores_in = os.pipe()  # for the evaluation that follows
writer.join()
train(5)
