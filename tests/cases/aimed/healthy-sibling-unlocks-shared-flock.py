# /// case
# story = "The trainer locks a cache file and forks a builder, which inherits the lock. The trainer then opens the file anew and waits for a shared lock, which it gets when the builder unlocks after 8 s."
# ranks = 0
# expect = "healthy"
# ///
import fcntl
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


def build(handle):
    time.sleep(8)
    os.write(handle, b"tokens")
    fcntl.flock(handle, fcntl.LOCK_UN)


train(30)
handle = os.open("cache.bin", os.O_CREAT | os.O_RDWR)
fcntl.flock(handle, fcntl.LOCK_EX)
builder = mp.Process(target=build, args=(handle,))
builder.start()
with open("cache.bin", "rb") as cache:
    fcntl.flock(cache, fcntl.LOCK_SH)
    print(cache.read())
builder.join()
train(5)
print("done")
