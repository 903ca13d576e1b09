# /// case
# story = "The trainer selects on an empty pipe. After 8 s a thread registers another that has data."
# ranks = 0
# expect = "healthy"
# ///
import os
import selectors
import socket
import threading
import time


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


def discover(selector):
    time.sleep(8)
    near, far = socket.socketpair()
    far.send(b"x")
    selector.register(near, selectors.EVENT_READ)
    time.sleep(1)


train(30)
selector = selectors.DefaultSelector()
reader, writer = os.pipe()
selector.register(reader, selectors.EVENT_READ)
threading.Thread(target=discover, args=(selector,)).start()
selector.select()
train(5)
