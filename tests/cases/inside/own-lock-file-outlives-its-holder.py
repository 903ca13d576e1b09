# /// case
# story = "A worker that made a lock file with O_EXCL is killed, and the parent retries for ever."
# ranks = 0
# causes = ["orphaned-lock"]
# must_say = ["SIGKILL"]
# ///
import multiprocessing
import os
import signal
import time


def acquire(path):
    while True:
        try:
            return os.open(path, os.O_CREAT | os.O_EXCL)  # blame
        except FileExistsError:
            time.sleep(0.1)  # blame


def build_index():
    acquire("index.building")
    os.kill(os.getpid(), signal.SIGKILL)


worker = multiprocessing.Process(target=build_index)
worker.start()
worker.join()
open("onset", "w").close()
acquire("index.building")
