# /// case
# story = "A tqdm subclass ends the decoder process when it is redrawn after a long pause. The decoder is stuck, and tqdm's monitor thread redraws the bar after 8 s."
# ranks = 0
# needs = ["tqdm"]
# expect = "healthy"
# ///
import multiprocessing as mp
import time
from tqdm import tqdm

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def decode():
    mp.Event().wait()


class Bar(tqdm):
    monitor_interval = 8.5
    decoder = None

    def display(self, *args, **kwargs):
        if self.decoder and time.time() - self.last_print_t > 5:
            self.decoder.terminate()
        return super().display(*args, **kwargs)


decoder = mp.Process(target=decode)
decoder.start()
with Bar(total=35, miniters=2, maxinterval=5) as bar:
    for _ in range(30):
        train(1)
        bar.update()
    bar.decoder = decoder
    decoder.join()
train(5)
print("done")
