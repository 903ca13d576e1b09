# /// case
# story = "The prefetch thread fails after 8 s without delivering anything. threading.excepthook starts a fallback reader, which feeds the queue on which the trainer waits."
# ranks = 0
# expect = "healthy"
# ///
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


def fetch():
    time.sleep(8)
    raise ConnectionError("mirror is down")


def main():
    batches = queue.Queue()

    def fall_back(failure):
        threading.Thread(target=batches.put, args=("local batch",)).start()

    threading.excepthook = fall_back
    train(30)
    threading.Thread(target=fetch).start()
    print(batches.get())
    train(5)


main()
print("done")
