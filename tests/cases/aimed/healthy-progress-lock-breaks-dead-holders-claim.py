# /// case
# story = "A worker dies holding the console lock, and the trainer waits for it. tqdm has been given a wrapper of that lock which breaks stale claims, and its monitor takes it on a routine round after 10 s."
# ranks = 0
# needs = ["tqdm"]
# expect = "healthy"
# ///
import multiprocessing as mp
import os
import sys
import time

from tqdm import tqdm

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", file=sys.__stdout__, flush=True)
        time.sleep(0.02)

console = mp.Lock()


class Forgiving:
    def acquire(self, *args, **kwargs):
        console.acquire(timeout=1)  # after that, the holder is taken to be dead
        return True

    def release(self, *error):
        console.release()

    __enter__, __exit__ = acquire, release


def preview():
    with console:
        os._exit(1)  # the image library crashes


train(30)
tqdm.set_lock(Forgiving())
for _ in tqdm(range(3), disable=False, file=open(os.devnull, "w")):
    train(1)
child = mp.Process(target=preview)
child.start()
child.join()
with console:
    print("epoch summary")
train(5)
