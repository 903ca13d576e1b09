# /// case
# story = "The collector runs a slot's __del__ while the pool's lock is held on the same thread."
# ranks = 0
# causes = ["lock-cycle"]
# provable = true
# must_say = ["finalizer"]
# wrong_fix = ["inner call"]
# ///
import gc
import threading

LOCK, FREE = threading.Lock(), []


class Slot:
    def __init__(self):
        self.itself = self

    def __del__(self):
        with LOCK:  # blame
            FREE.append(0)


def allocate():
    with LOCK:
        return [[] for _ in range(5000)]


gc.collect()
Slot()
open("onset", "w").close()
allocate()
