# /// case
# story = "A cache writer dies inside a with block on a multiprocessing lock. A janitor process finds the stale owner on its next round, 8 s later, and frees the lock for the trainer."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import os
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def write_cache(lock, owner):
    with lock:
        owner.value = os.getpid()
        os._exit(3)


def janitor(unlock, owner):
    time.sleep(8.6)
    if owner.value and not os.path.exists(f"/proc/{owner.value}"):
        unlock()


lock, owner = mp.Lock(), mp.RawValue("i", 0)
cleaner = mp.Process(target=janitor, args=(lock.release, owner))
cleaner.start()
train(30)
writer = mp.Process(target=write_cache, args=(lock, owner))
writer.start()
writer.join()
with lock:
    train(5)
cleaner.join()
print("done")
