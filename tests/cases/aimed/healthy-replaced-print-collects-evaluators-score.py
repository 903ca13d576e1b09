# /// case
# story = "The job replaces the built-in print, as many distributed scripts do, and its version also collects lines with a score. A legacy evaluator in a thread prints one after 11 s."
# ranks = 0
# expect = "healthy"
# ///
import builtins
import queue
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


class Console:
    def __init__(self, original):
        self.original, self.scores = original, queue.Queue()

    def __call__(self, *words, **options):
        self.original("[rank 0]", *words, **options)
        if words[:1] == ("mAP",):
            self.scores.put(words[1])


def evaluate():
    time.sleep(11)
    print("mAP", 0.41)


builtins.print = console = Console(print)
train(30)
threading.Thread(target=evaluate).start()
best = console.scores.get()
train(5)
print("done")
