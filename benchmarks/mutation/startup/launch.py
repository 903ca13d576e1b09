"""Starts the ranks of a script as torchrun does, without the cost of importing torch: launch.py RANKS SCRIPT..."""

import os
import subprocess
import sys
import time

POLL_S, GRACE_S = 0.1, 30  # torchrun's


def variables(rank, count):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "LOCAL_SIZE": count}
    return {name: str(value) for name, value in place.items()}


def stop(ranks):
    deadline = time.monotonic() + GRACE_S
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        while rank.poll() is None:
            if time.monotonic() > deadline:
                rank.kill()
            time.sleep(POLL_S)


def wait_for(ranks):
    """Return the job's exit status. When one rank fails, the others are ended."""
    while running := [rank for rank in ranks if rank.poll() is None]:
        if any(rank.returncode for rank in ranks):
            stop(running)
        else:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            time.sleep(POLL_S)
    return int(any(rank.returncode for rank in ranks))


if __name__ == "__main__":
    count, command = int(sys.argv[1]), [sys.executable, *sys.argv[2:]]
    sys.exit(wait_for([subprocess.Popen(command, env=os.environ | variables(rank, count)) for rank in range(count)]))
