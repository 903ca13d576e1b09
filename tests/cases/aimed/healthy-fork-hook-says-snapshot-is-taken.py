# /// case
# story = "A saver thread takes copy-on-write snapshots by forking, once the disk is free 11 s later. The trainer may change the weights again when an at-fork hook says that the fork has happened."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import os
import pathlib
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


forked = threading.Event()
os.register_at_fork(after_in_parent=forked.set)


def save():
    time.sleep(11)
    if (child := os.fork()) == 0:
        pathlib.Path("snapshot.txt").write_text(str(weight))
        raise SystemExit
    os.waitpid(child, 0)


train(30)
threading.Thread(target=save).start()
forked.wait()
train(5)
print("done")
