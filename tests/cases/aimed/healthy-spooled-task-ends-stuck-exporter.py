# /// case
# story = "A thread runs tasks that it unpickles. One that falls due after 8 s kills the child that the trainer waits for."
# ranks = 0
# expect = "healthy"
# ///
import functools
import multiprocessing as mp
import os
import pickle
import threading
import time


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


def spool():
    time.sleep(8)
    with open("task.pkl", "rb") as file:
        pickle.load(file)()


def export():
    lock = threading.Lock()
    with lock:
        with lock:
            pass


train(30)
child = mp.Process(target=export)
child.start()
with open("task.pkl", "wb") as out:
    pickle.dump(functools.partial(os.kill, child.pid, 9), out)
threading.Thread(target=spool).start()
child.join()
train(5)
