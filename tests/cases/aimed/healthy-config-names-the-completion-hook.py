# /// case
# story = "The configuration names a download's completion hook by its dotted path. The downloader resolves and calls it after 11 s, and the hook frees the trainer."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import json
import pkgutil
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


config = json.loads('{"shard": "train-0002", "on_done": "__main__:shard_arrived"}')
arrived = threading.Event()


def shard_arrived(name):
    print("got", name)
    arrived.set()


def download(config):
    time.sleep(11)
    pkgutil.resolve_name(config["on_done"])(config["shard"])


train(30)
threading.Thread(target=download, args=(config,)).start()
arrived.wait()
train(5)
print("done")
