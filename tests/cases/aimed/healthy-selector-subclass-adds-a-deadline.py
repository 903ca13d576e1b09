# /// case
# story = "A selector subclass adds the round's deadline, a timerfd, to every select without registering it. A client never reports, and the round closes after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import ctypes
import multiprocessing as mp
import select
import selectors
import struct
import sys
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


class RoundSelector(selectors.SelectSelector):
    def __init__(self, seconds):
        super().__init__()
        self.deadline = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
        libc.timerfd_settime(self.deadline, 0, struct.pack("4q", 0, 0, seconds, 0), None)

    def _select(self, reads, writes, errors, timeout=None):
        return select.select([*reads, self.deadline], writes, errors, timeout)


ours, theirs = mp.Pipe()
client = mp.Process(target=theirs.recv)
client.start()
train(30)
with RoundSelector(11) as selector:
    selector.register(ours, selectors.EVENT_READ)
    print(len(selector.select()), "clients reported")
ours.send("sit this one out")
client.join()
train(5)
