"""Ways for a DataLoader worker to fail, and a dataset that plays them at chosen samples."""

import ctypes
import gc
import glob
import os
import random
import signal
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

HELD_AT_FORK = threading.Lock()


def _worker_variable(name):
    frame = sys._getframe()
    while frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    return frame.f_locals[name]


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def crashed():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    ctypes.string_at(0)


def exited():
    os._exit(0)


def orphaned_lock():
    _worker_variable("data_queue")._wlock.acquire()
    killed()


def orphaned_event():
    _worker_variable("done_event")._cond.acquire()
    killed()


def _half_a_message():
    queue = _worker_variable("data_queue")
    queue._wlock.acquire()
    os.write(queue._writer.fileno(), struct.pack("!i", 1000) + bytes(10))


def torn():
    _half_a_message()
    killed()


def torn_and_stopped():
    _half_a_message()
    stopped()


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def deadlocked():
    lock = threading.Lock()
    with lock, lock:
        pass


def piped():
    """It waits for a program, which waits for room in a pipe that nobody reads."""
    subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()


def slow():
    while not Path("go").exists():
        time.sleep(0.02)


def slow_program():
    subprocess.run(["sh", "-c", "until test -e go; do sleep 0.1; done"])


def slow_thread():
    with ThreadPoolExecutor() as threads:
        threads.submit(slow).result()


def computing():
    while not Path("go").exists():
        sum(range(100_000))


def timed():
    while not threading.Event().wait(3) and not Path("go").exists():
        pass


def reading():
    with open("fifo") as fifo:
        fifo.read()


def lost():
    _worker_variable("data_queue").put = lambda _: None


DEATHS = ["killed", "crashed", "exited", "orphaned_lock", "orphaned_event", "torn"]
HANGS = ["stopped", "deadlocked", "piped", "lost", "torn_and_stopped"]


class Faulty(torch.utils.data.Dataset):
    """`plan` gives a fault for some indices. Each strikes `times` times, and leaves a file when it does."""

    def __init__(self, size, plan=(), times=1):
        self.size, self.plan, self.times = size, dict(plan), times

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with HELD_AT_FORK:
            pass
        if index in self.plan:
            for time_ in range(self.times):
                mark = Path(f"fault-{index}-{time_}")
                if not mark.exists():
                    mark.write_text(str(time.time()))
                    globals()[self.plan[index]]()
                    break
        return index, torch.tensor([torch.rand((), dtype=torch.float64), random.random(), np.random.rand()])


def holdings():
    """What this process has that a healed loader could leak."""
    gc.collect()
    me = psutil.Process()
    return {
        "children": sorted(child.pid for child in me.children(recursive=True)),
        "descriptors": me.num_fds(),
        "threads": threading.active_count(),
        "mapped": sum("/dev/shm/" in line for line in Path("/proc/self/maps").read_text().splitlines()),
    }


def leaks(before, workers):
    """Queues close on threads of their own, so give them time."""
    deadline = time.monotonic() + 20
    while (now := holdings()) != before and time.monotonic() < deadline:
        time.sleep(0.05)
    found = {key: [before[key], now[key]] for key in now if now[key] != before[key]}
    segments = [path for pid in workers for path in glob.glob(f"/dev/shm/torch_{pid}_*")]
    return {**found, "segments": segments} if segments else found
