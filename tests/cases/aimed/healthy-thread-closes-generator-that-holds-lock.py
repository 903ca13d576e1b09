# /// case
# story = "A shard reader is a generator that holds the cache lock. The trainer leaves it half read, hands it to a clean-up thread and asks for the lock; the thread closes the reader after 8 s."
# ranks = 0
# expect = "healthy"
# ///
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


cache_lock = threading.Lock()


def read_shard():
    with cache_lock:
        yield from range(100)


def retire(reader):
    time.sleep(8)
    reader.close()


reader = read_shard()
next(reader)
train(30)
threading.Thread(target=retire, args=(reader,)).start()
with cache_lock:
    train(5)
print("done")
