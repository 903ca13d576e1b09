# /// case
# story = "A sensor driver in C blocks reading a pipe in its own thread, and calls a Python callback for each sample. The simulator process sends the first after 8 s, while the trainer waits on a queue."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import multiprocessing as mp
import os
import pathlib
import queue
import subprocess
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


pathlib.Path("sensor.c").write_text("""
#include <pthread.h>
#include <unistd.h>
static int fd;
static pthread_t t;
static void (*deliver)(int);
static void *run(void *arg) { char c; while (read(fd, &c, 1) == 1) deliver(c); return 0; }
void start(int source, void (*cb)(int)) { fd = source; deliver = cb; pthread_create(&t, 0, run, 0); }
void stop(void) { pthread_join(t, 0); }
""")
subprocess.run("gcc -w -shared -fPIC -pthread sensor.c -o sensor.so".split(), check=True)
sensor = ctypes.CDLL("./sensor.so")


def simulate(fd):
    time.sleep(8)
    os.write(fd, b"x")


train(30)
source, sink = os.pipe()
simulator = mp.Process(target=simulate, args=(sink,))
simulator.start()
os.close(sink)
samples = queue.SimpleQueue()
callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(samples.put)
sensor.start(source, callback)
print("sample", samples.get())
sensor.stop()
simulator.join()
train(5)
print("done")
