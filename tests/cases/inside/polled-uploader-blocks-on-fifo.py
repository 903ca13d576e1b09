# /// case
# story = "The trainer polls a flag that an uploader sets. The uploader is blocked opening a FIFO, beside a heartbeat."
# ranks = 0
# causes = ["blocked-io"]
# must_say = ["uploader"]
# ///
import os
import threading
import time


class Uploader:
    def __init__(self):
        self.finished = False
        threading.Thread(target=self.upload, name="uploader", daemon=True).start()

    def upload(self):
        with open("remote", "w") as out:  # blame
            out.write("weights")
        self.finished = True

    def flush(self):
        while not self.finished:
            time.sleep(0.05)


def heartbeat():
    while True:
        time.sleep(0.2)


os.mkfifo("remote")
threading.Thread(target=heartbeat, daemon=True).start()
open("onset", "w").close()
Uploader().flush()
