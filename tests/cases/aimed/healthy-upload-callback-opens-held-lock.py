# /// case
# story = "Inside a with block on a plain lock, the trainer starts an upload and takes the lock again to wait for it. The upload's completion callback is the lock's __exit__, called after 8 s."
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


slot = threading.Lock()


def upload(on_done):
    time.sleep(8)
    on_done(None, None, None)


train(30)
with slot:
    threading.Thread(target=upload, args=(slot.__exit__,)).start()
    slot.acquire()
    train(5)
print("done")
