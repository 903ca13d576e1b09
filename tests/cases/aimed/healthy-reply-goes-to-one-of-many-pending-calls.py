# /// case
# story = "An RPC client keeps the completion callbacks of 500 pending reward requests in a table. The trainer needs the newest, which the dispatcher answers after 11 s."
# ranks = 0
# expect = "healthy"
# ///
import threading
import time
from concurrent.futures import Future

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


pending = {}


def request(key):
    future = Future()
    pending[key] = future.set_result
    return future


def dispatch():
    time.sleep(11)
    while pending:
        key, complete = pending.popitem()
        complete(key / 500)


train(30)
rewards = [request(key) for key in range(500)]
threading.Thread(target=dispatch).start()
print("reward", rewards[-1].result())
train(5)
print("done")
