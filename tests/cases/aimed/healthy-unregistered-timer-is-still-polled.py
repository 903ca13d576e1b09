# /// case
# story = "A collector thread polls a pipe and a flush timer. The trainer unregisters the timer at the end of an epoch and joins the collector, whose poll under way still has it and returns after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import ctypes
import os
import selectors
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
metrics, metrics_in = os.pipe()
flush = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
libc.timerfd_settime(flush, 0, struct.pack("4q", 12, 0, 12, 0), None)
selector = selectors.PollSelector()
selector.register(metrics, selectors.EVENT_READ)
selector.register(flush, selectors.EVENT_READ)


def collect():
    while flush in selector.get_map():
        for key, _ in selector.select():
            os.read(key.fd, 4096)


collector = threading.Thread(target=collect)
collector.start()
train(30)
selector.unregister(flush)
collector.join()
train(5)
