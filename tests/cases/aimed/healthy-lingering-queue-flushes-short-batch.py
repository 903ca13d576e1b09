# /// case
# story = "A multiprocessing queue is tuned to wake its feeder only for 8 items, or after lingering 11 s. The actor's last 3 rollouts wait out that time, while the trainer reads and the actor awaits new weights."
# ranks = 0
# expect = "healthy"
# ///
import functools
import multiprocessing as mp
import multiprocessing.queues
import sys
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", file=sys.__stdout__, flush=True)
        time.sleep(0.02)

class LingeringQueue(mp.queues.Queue):
    def _start_thread(self):
        self._notempty.wait = functools.partial(self._notempty.wait, 11)
        super()._start_thread()

    def put(self, item):
        self._sem.acquire()
        with self._notempty:
            if self._thread is None:
                self._start_thread()
            self._buffer.append(item)
            if len(self._buffer) >= 8:
                self._notempty.notify()


def act():
    for count in iter(orders.get, None):
        for index in range(count):
            rollouts.put(index)


rollouts, orders = LingeringQueue(ctx=mp.get_context()), mp.SimpleQueue()
actor = mp.Process(target=act)
actor.start()
for count in (1, 3):
    orders.put(count)
    for _ in range(count):
        rollouts.get()
    train(30)
orders.put(None)
actor.join()
