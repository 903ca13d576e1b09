# /// case
# story = "An averaging thread gives up the weights lock inside its with block while it waits for the next step. An exporter takes the lock for 8 s through an ExitStack, and the trainer waits for it."
# ranks = 0
# expect = "healthy"
# ///
import contextlib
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


weights_lock = threading.RLock()
stepped = threading.Event()
exporting = threading.Event()


@contextlib.contextmanager
def unlocked(lock):
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def average():
    with weights_lock:
        with unlocked(weights_lock):
            stepped.wait()
        print("averaged", weight)


def export():
    with contextlib.ExitStack() as stack:
        stack.enter_context(weights_lock)
        exporting.set()
        time.sleep(8)


threading.Thread(target=average).start()
train(30)
threading.Thread(target=export).start()
exporting.wait()
with weights_lock:
    train(5)
stepped.set()
print("done")
