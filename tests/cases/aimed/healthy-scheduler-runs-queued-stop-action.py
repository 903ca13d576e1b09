# /// case
# story = "A housekeeping thread runs a sched.scheduler. One queued action, due in 8 s, is an ExitStack's close, which ends the stuck evaluator that the trainer is joining."
# ranks = 0
# expect = "healthy"
# ///
import contextlib
import functools
import multiprocessing as mp
import os
import sched
import signal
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


def evaluate(requests):
    requests.get()


train(30)
requests = mp.SimpleQueue()
evaluator = mp.Process(target=evaluate, args=(requests,))
evaluator.start()
resources = contextlib.ExitStack()
resources.callback(functools.partial(os.kill, evaluator.pid, signal.SIGTERM))
chores = sched.scheduler()
chores.enter(8, 0, resources.close)
threading.Thread(target=chores.run).start()
evaluator.join()
train(5)
print("done")
