# /// case
# story = "A pool thread's initializer keeps the only database session in a threading.local. The pool is shut down without waiting; when its last task ends 8 s later, the session is dropped and its slot goes to the trainer."
# ranks = 0
# expect = "healthy"
# ///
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


class Session:
    def __init__(self, slots):
        slots.acquire()
        self.slots = slots

    def __del__(self):
        self.slots.release()


def main():
    slots, local = threading.Semaphore(1), threading.local()

    def connect():
        local.session = Session(slots)

    pool = ThreadPoolExecutor(1, initializer=connect)
    pool.submit(int).result()
    train(30)
    pool.submit(time.sleep, 8)
    pool.shutdown(wait=False)
    with slots:
        train(5)


main()
print("done")
