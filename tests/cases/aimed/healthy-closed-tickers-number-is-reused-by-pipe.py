# /// case
# story = "The trainer closes a reporter's timerfd to stop it, opens a pipe that gets the same number, and joins the reporter. The read under way still has the timer, which ticks after 11 s."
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
stopping = False


def report(ticker):
    while not stopping:
        os.read(ticker, 8)
        print("weight", weight)


ticker = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
libc.timerfd_settime(ticker, 0, struct.pack("4q", 12, 0, 12, 0), None)
reporter = threading.Thread(target=report, args=(ticker,))
reporter.start()
train(30)
stopping = True
os.close(ticker)
scores, scores_in = os.pipe()  # for the next phase
reporter.join()
train(5)
