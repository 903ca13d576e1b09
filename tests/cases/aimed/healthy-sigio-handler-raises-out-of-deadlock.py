# /// case
# story = "The trainer joins a prefetcher that waits for a lock the trainer holds. Its control socket is in O_ASYNC mode, so a skip command from the controller process after 8 s raises out of the join."
# ranks = 0
# expect = "healthy"
# ///
import fcntl
import multiprocessing as mp
import os
import signal
import socket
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


class Skip(Exception):
    pass


def on_command(signum, frame):
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    raise Skip


def control(channel):
    time.sleep(8.6)
    channel.send(b"skip")


def prefetch():
    with index_lock:
        print("prefetched")


ours, theirs = socket.socketpair()
controller = mp.Process(target=control, args=(theirs,))
controller.start()
signal.signal(signal.SIGIO, on_command)
fcntl.fcntl(ours, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)
index_lock = threading.RLock()
train(30)
try:
    with index_lock:
        prefetcher = threading.Thread(target=prefetch)
        prefetcher.start()
        prefetcher.join()
except Skip:
    print("skipped")
controller.join()
train(5)
print("done")
