"""The faults of a job that is struck several times. Each strikes once, and what every rank does goes into a log."""

import functools
import json
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import torch

PLAN = json.loads(os.environ.get("STRIKES", "[]"))  # each is an ending, a rank, a step and a place
ATTEMPT = len(list(Path().glob("struck-*")))  # Each strike ends one.
ON_GPU = "ON_GPU" in os.environ
STEP_S = float(os.environ.get("STEP_S", 0))  # until the first strike, for a fault that comes from outside
SLOW_STEPS, SLOW_STEP_CYCLES = 3, 14 * 10**8  # Steps of 0.7 s let Python get ahead of the GPU before each strike.


def log(rank, **facts):
    # hangdog keeps repeated lines out of a file that is opened by name, and this log is to show them.
    with open(os.open(f"log-{rank}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "a") as file:
        print(json.dumps({**facts, "time": time.time()}), file=file)


@functools.cache
def device_step(rank):
    """Return a tensor in a file, into which the GPU writes each step that it finishes."""
    shared = torch.from_file(f"device-{ATTEMPT}-{rank}", shared=True, size=1, dtype=torch.int64)
    torch.cuda.cudart().cudaHostRegister(shared.data_ptr(), 8, 0)
    return shared


def reach(rank, step, place):
    if place == "forward" and not ATTEMPT:
        time.sleep(STEP_S)
    if ON_GPU and place == "updated":
        device_step(rank).copy_(torch.full((1,), step + 1, device="cuda"), non_blocking=True)
    ending, culprit, due, where = PLAN[ATTEMPT] if len(PLAN) > ATTEMPT else [None] * 4
    if ON_GPU and place == "forward" and ending and due - step <= SLOW_STEPS:
        torch.cuda._sleep(SLOW_STEP_CYCLES)
    # A rank whose Python was ahead may have carried the job past the step that is due.
    if [culprit, where] == [rank, place] and step >= due and not Path(f"struck-{ATTEMPT}").exists():
        Path(f"struck-{ATTEMPT}").write_text(str(time.time()))
        if ON_GPU:
            log(rank, ahead=step + (1 if place == "updated" else 0) - max(int(device_step(rank)), resumed_at(rank)))
        strike(ending)


def resumed_at(rank):
    entries = map(json.loads, Path(f"log-{rank}.jsonl").read_text().splitlines())
    return [entry["resumed"] for entry in entries if "resumed" in entry][-1]


def strike(ending):
    if ending == "hang":
        threading.Event().wait()
    elif ending == "sleep":
        time.sleep(1000)
    elif ending == "requeue":
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(2)
    elif ending == "exception":
        raise RuntimeError("struck")
    elif ending == "late preemption":
        threading.Timer(random.Random(ATTEMPT).uniform(0, 0.8), strike, ["preemption"]).start()
    elif ending == "preemption":  # as Slurm does, to every process of the job
        supervisor = next(each for each in psutil.Process().parents() if "--dir" in each.cmdline())
        for each in (supervisor, *supervisor.children(recursive=True)):
            each.terminate()
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[ending])
