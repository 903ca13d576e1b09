# /// case
# story = "A batching library adds its flush timer, a timerfd, to the epoll descriptor of the trainer's selector. No more rollouts come, so the timer ends the wait after 11 s and a short batch is used."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import os
import select
import selectors
import struct
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def add_flush_timer(epoll_fd, seconds):
    libc = ctypes.CDLL(None)
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(timer, 0, struct.pack("4l", 0, 0, seconds, 0), None)
    with select.epoll.fromfd(os.dup(epoll_fd)) as shared:
        shared.register(timer, select.EPOLLIN)


rollouts, actors_end = os.pipe()
selector = selectors.EpollSelector()
selector.register(rollouts, selectors.EVENT_READ)
train(30)
add_flush_timer(selector.fileno(), 11)
if not selector.select():
    print("flushing a short batch")
train(5)
print("done")
