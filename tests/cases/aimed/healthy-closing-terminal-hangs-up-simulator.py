# /// case
# story = "A simulator runs on a pseudo-terminal and gets stuck on a lock. The trainer waits for it; a timer closes the terminal after 8 s, and the hang-up ends the simulator."
# ranks = 0
# expect = "healthy"
# ///
import os
import pty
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


train(30)
pid, terminal = pty.fork()
if pid == 0:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    scene = threading.Lock()
    with scene:
        with scene:
            os._exit(0)
threading.Timer(8, os.close, [terminal]).start()
print("simulator ended", os.waitpid(pid, 0)[1])
train(5)
print("done")
