# /// case
# story = "A sandboxed child deadlocks while its other thread spins, until its limit on CPU time ends it."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import resource
import threading
import time


def train(steps):
    for step in range(steps):
        print(f"step {step}", flush=True)
        time.sleep(0.02)


def spin():
    while True:
        pass


def sandbox():
    resource.setrlimit(resource.RLIMIT_CPU, (6, 6))
    threading.Thread(target=spin, daemon=True).start()
    lock = threading.Lock()
    with lock:
        with lock:
            pass


train(30)
child = mp.Process(target=sandbox)
child.start()
child.join()
train(5)
