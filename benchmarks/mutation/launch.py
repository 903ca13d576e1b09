"""Starts the ranks of a script as torchrun does, without the cost of importing torch: launch.py RANKS SCRIPT..."""

import os
import subprocess
import sys

GRACE_S = 30  # torchrun's


def start(rank, count, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "LOCAL_SIZE": count}
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | {k: str(v) for k, v in place.items()})


def stop(ranks):
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        try:
            rank.wait(GRACE_S)
        except subprocess.TimeoutExpired:
            rank.kill()


def main(count, arguments):
    ranks = [start(rank, count, arguments) for rank in range(count)]
    running = {rank.pid: rank for rank in ranks}
    while running:
        pid, status = os.wait()
        del running[pid]
        if status:
            stop(running.values())
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
