# /// case
# story = "A session thread starts an environment process with a parent-death signal, and returns when its 8 s lease is over. The kernel then ends the stuck environment, which the trainer is reading from."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import multiprocessing as mp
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


libc = ctypes.CDLL(None)
PR_SET_PDEATHSIG = 1


def environment(pipe):
    libc.prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    pipe.recv()


def session(process, started):
    process.start()
    started.set()
    time.sleep(8)


train(30)
ours, theirs = mp.Pipe()
env = mp.Process(target=environment, args=(theirs,))
started = threading.Event()
threading.Thread(target=session, args=(env, started)).start()
started.wait()
theirs.close()
try:
    ours.recv()
except EOFError:
    print("episode dropped")
env.join()
train(5)
print("done")
