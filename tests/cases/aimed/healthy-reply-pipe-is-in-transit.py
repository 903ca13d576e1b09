# /// case
# story = "The trainer sends the write end of a reply pipe to a scoring process over a Unix socket, and reads the other end. The scorer warms up for 8 s before it receives the descriptor and answers."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import os
import socket
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def score(channel):
    time.sleep(8.6)
    _, fds, _, _ = socket.recv_fds(channel, 16, 1)
    os.write(fds[0], b"0.93")


ours, theirs = socket.socketpair()
scorer = mp.Process(target=score, args=(theirs,))
scorer.start()
train(30)
reply, sink = os.pipe()
socket.send_fds(ours, [b"score"], [sink])
os.close(sink)
print(os.read(reply, 16))
scorer.join()
train(5)
print("done")
