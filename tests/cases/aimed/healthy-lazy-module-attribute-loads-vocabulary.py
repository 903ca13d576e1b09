# /// case
# story = "A project module loads its vocabulary on first use, in a module-level __getattr__, and then sets an event. A warm-up thread first uses it after 11 s, while the trainer waits on the event."
# ranks = 0
# expect = "healthy"
# ///
import pathlib
import sys
import threading
import time

pathlib.Path("assets.py").write_text("""
import threading

loaded = threading.Event()


def __getattr__(name):
    global vocabulary
    if name != "vocabulary":
        raise AttributeError(name)
    vocabulary = ["<pad>", "the"]
    loaded.set()
    return vocabulary
""")
sys.path.insert(0, str(pathlib.Path.cwd()))
import assets

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def warm_up():
    time.sleep(11)
    print(len(assets.vocabulary), "words")


train(30)
threading.Thread(target=warm_up).start()
assets.loaded.wait()
train(5)
print("done")
