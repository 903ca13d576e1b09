"""The faults of a job that is struck several times. Each strikes once, and what every rank does goes into a log."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil

PLAN = json.loads(os.environ.get("STRIKES", "[]"))  # each is an ending, a rank, a step and a place


def log(rank, **facts):
    with open(f"log-{rank}.jsonl", "a") as file:
        print(json.dumps({**facts, "time": time.time()}), file=file)


def reach(rank, step, place):
    for number, (ending, *where) in enumerate(PLAN):
        if where == [rank, step, place] and not Path(f"struck-{number}").exists():
            Path(f"struck-{number}").write_text(str(time.time()))
            strike(ending)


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
    elif ending == "preemption":  # as Slurm does, to every process of the job
        supervisor = next(each for each in psutil.Process().parents() if "--dir" in each.cmdline())
        for each in (supervisor, *supervisor.children(recursive=True)):
            each.terminate()
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[ending])
