# /// case
# story = "A simulator's C client library has a watchdog thread, which ends the simulator process if a reset takes 11 s. The trainer joins the stuck simulator."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import ctypes
import multiprocessing as mp
import subprocess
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


SOURCE = """
#include <pthread.h>
#include <signal.h>
#include <unistd.h>
static void *watch(void *pid) { sleep(11); kill((long)pid, SIGKILL); return 0; }
void guard(long pid) { pthread_t t; pthread_create(&t, 0, watch, (void *)pid); pthread_detach(t); }
"""
subprocess.run("gcc -shared -fPIC -pthread -x c - -o client.so".split(), input=SOURCE, text=True, check=True)
client = ctypes.CDLL("./client.so")


def reset():
    threading.Event().wait()


train(30)
simulator = mp.Process(target=reset)
simulator.start()
client.guard(ctypes.c_long(simulator.pid))
simulator.join()
train(5)
print("done")
