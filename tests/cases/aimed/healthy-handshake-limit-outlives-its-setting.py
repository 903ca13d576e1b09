# /// case
# story = "A tuner's handshake begins under a 12 s kernel time-out, which the trainer clears for the session that follows. The read that is under way keeps its limit, fails, and the trainer uses default settings."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


ours, tuners = socket.socketpair()
threading.Thread(target=tuners.recv, args=(1,), daemon=True).start()  # it expects us to speak first


def limit(seconds):
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


with ThreadPoolExecutor(1) as pool:
    limit(12)
    greeting = pool.submit(ours.recv, 64)
    train(30)
    limit(0)
    try:
        greeting.result()
    except BlockingIOError:
        print("no tuner, using defaults")
train(5)
print("done")
