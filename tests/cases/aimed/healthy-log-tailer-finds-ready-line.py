# /// case
# story = "The trainer follows its preprocessor's log with torch elastic's TailLog, which looks every 12 s. The preprocessor has long finished when the tailer sees its last line and lets the trainer go on."
# ranks = 0
# expect = "healthy"
# ///
import os
import pathlib
import subprocess
import threading
import time

from torch.distributed.elastic.multiprocessing.tail_log import TailLog

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


class Watcher:
    ready = threading.Event()

    def write(self, line):
        if "READY" in line:
            self.ready.set()

    def flush(self):
        pass


log = pathlib.Path("prepare.log")
log.touch()
tail = TailLog("prepare", {0: str(log)}, Watcher(), interval_sec=12).start()
train(30)
with log.open("a") as output:
    subprocess.run(["echo", "READY"], stdout=output, check=True)
Watcher.ready.wait()
train(5)
print("done", flush=True)
os._exit(0)  # do not sit out the tailer's next sleep
