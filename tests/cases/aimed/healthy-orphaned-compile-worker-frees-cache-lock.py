# /// case
# story = "A warm-up process leaves an idle compile worker behind, which has inherited the cache's lock. The trainer wants the lock 48 s later, and gets it when Inductor's watchdog ends the orphan at its 60 s check."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import fcntl
import multiprocessing as mp
import os
import time

from torch._inductor.compile_worker.utils import _async_compile_initializer

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def compile_worker(parent, tasks, started):
    _async_compile_initializer(parent)
    started.set()
    tasks.get()


def warm_up():
    with open("cache.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        started = mp.Event()
        mp.Process(target=compile_worker, args=(os.getpid(), mp.SimpleQueue(), started)).start()
        started.wait()
        os._exit(0)


warming = mp.Process(target=warm_up)
warming.start()
warming.join()
epoch_ends = time.monotonic() + 48
while time.monotonic() < epoch_ends:
    train(10)
with open("cache.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
train(5)
print("done")
