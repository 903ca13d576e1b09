# /// case
# story = "The job borrows torch elastic's periodic timer to refill its request quota every 12 s. The trainer uses up the quota and waits for the next refill."
# ranks = 0
# expect = "healthy"
# ///
import datetime
import threading
import time

from torch.distributed.elastic.rendezvous.utils import _PeriodicTimer

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


quota = threading.Semaphore(30)
timer = _PeriodicTimer(datetime.timedelta(seconds=12), quota.release, 30)
timer.start()
for _ in range(35):
    quota.acquire()
    train(1)
timer.cancel()
print("done")
