# /// case
# story = "An embedded inference server says that it is up only in its log. The trainer puts a filter on that logger and waits for the line, which comes after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import logging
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


class Started(logging.Filter):
    def __init__(self):
        super().__init__()
        self.seen = threading.Event()

    def filter(self, record):
        if "startup complete" in record.getMessage():
            self.seen.set()
        return True


def serve():
    time.sleep(11)
    logging.getLogger("server").warning("startup complete")


started = Started()
logging.getLogger("server").addFilter(started)
train(30)
threading.Thread(target=serve).start()
started.seen.wait()
train(5)
print("done")
