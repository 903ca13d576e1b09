# /// case
# story = "A worker waits for a shard that never comes. After 8 s the downloader process logs an error, and a handler behind the trainer's QueueListener ends the worker that the trainer is joining."
# ranks = 0
# expect = "healthy"
# ///
import logging
import multiprocessing as mp
import time
from logging.handlers import QueueHandler, QueueListener

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def unpack(shards):
    shards.get()


def download(records):
    log = logging.getLogger("download")
    log.addHandler(QueueHandler(records))
    time.sleep(8)
    log.error("shard 7 is missing")


class StopOnError(logging.Handler):
    def emit(self, record):
        if record.levelno >= logging.ERROR:
            worker.terminate()


train(30)
records, shards = mp.Queue(), mp.Queue()
worker = mp.Process(target=unpack, args=(shards,))
worker.start()
downloader = mp.Process(target=download, args=(records,))
downloader.start()
listener = QueueListener(records, StopOnError())
listener.start()
worker.join()
train(5)
downloader.join()
listener.stop()
print("done")
