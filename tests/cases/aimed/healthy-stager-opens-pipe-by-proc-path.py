# /// case
# story = "The trainer gives a staging process the /proc path of its pipe as an output file. The stager opens the path only when it has data, 8 s later."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import os
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def stage(orders):
    path = orders.recv()
    time.sleep(8)
    with open(path, "wb") as out:
        out.write(b"shard-3")


ours, theirs = mp.Pipe()
stager = mp.Process(target=stage, args=(theirs,))
stager.start()
train(30)
source, sink = os.pipe()
ours.send(f"/proc/{os.getpid()}/fd/{sink}")
print(os.read(source, 16))
stager.join()
train(5)
print("done")
