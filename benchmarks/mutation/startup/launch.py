"""Starts the ranks of a script as torchrun does, without the cost of importing torch: launch.py RANKS SCRIPT..."""

import os
import sys

import psutil

GRACE_S = 30  # torchrun's


def variables(rank, count):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "LOCAL_SIZE": count}
    return {name: str(value) for name, value in place.items()}


def stop(ranks):
    for rank in ranks:
        rank.terminate()
    for rank in psutil.wait_procs(ranks, GRACE_S)[1]:
        rank.kill()
        rank.wait()


def wait_for(ranks):
    """Return the job's exit status. When one rank fails, the others are ended."""
    running = {rank.pid: rank for rank in ranks}
    while running:
        pid, status = os.wait()
        del running[pid]
        if status:
            stop(running.values())
            return 1
    return 0


if __name__ == "__main__":
    count, command = int(sys.argv[1]), [sys.executable, *sys.argv[2:]]
    sys.exit(wait_for([psutil.Popen(command, env=os.environ | variables(rank, count)) for rank in range(count)]))
