# /// case
# story = "Automatic garbage collection is off, and a thread collects after 8 s. The only staging buffer belongs to a dropped batch in a reference cycle, whose __del__ returns it to the pool."
# ranks = 0
# expect = "healthy"
# ///
import gc
import queue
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


class Batch:
    def __init__(self, pool):
        self.pool = pool
        self.buffer = pool.get()
        self.views = [self]

    def __del__(self):
        self.pool.put(self.buffer)


def collect():
    time.sleep(8)
    gc.collect()


def main():
    gc.disable()
    pool = queue.SimpleQueue()
    pool.put(bytearray(1024))
    batch = Batch(pool)
    train(30)
    del batch
    threading.Thread(target=collect).start()
    print(len(Batch(pool).buffer))
    train(5)


main()
print("done")
