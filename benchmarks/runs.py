"""Time of `hangdog status` on a folder of runs, each with an incident: python benchmarks/runs.py [RUNS]"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HANGDOG = Path(sys.executable).with_name("hangdog")
DEADLOCK = "import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()\n"


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    with tempfile.TemporaryDirectory() as scratch:
        (script := Path(scratch, "train.py")).write_text(DEADLOCK)
        real, runs = Path(scratch, "real"), Path(scratch, "runs")
        command = [HANGDOG, "run", "--dir", real, "--on-hang", "kill", "--", sys.executable, script]
        subprocess.run(command, capture_output=True, check=False)
        for number in range(count):
            shutil.copytree(real, runs / f"slurm-{number}", ignore=shutil.ignore_patterns("*.html", "*.md"))
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run([HANGDOG, "status", "--json", runs], capture_output=True, check=True)
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert json.loads(done.stdout)["total"]["incidents"] == count
    print(f"{count} runs: {wall:.1f} s, {sum(after[:2]) - sum(before[:2]):.1f} s of CPU")


if __name__ == "__main__":
    main()
