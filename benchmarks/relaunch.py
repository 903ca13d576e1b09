"""Times the way from a saved state to the new launch. From the root: python -m benchmarks.relaunch [JOB...]"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.support.jobs import HANGDOG, Job, free_port, torchrun

SCRIPT = str(Path(__file__).with_name("jobs") / "relaunched.py")
FAULTS = ("exception", "kill", "hang")
RUN = [HANGDOG, "run", "--resume", "--on-hang", "restart", "--stall-after", "20s", "--give-up-after", "40s"]
STAMP = ["sh", "-c", 'touch launch-$HANGDOG_ATTEMPT; exec "$@"', "sh"]
JOBS = {"plain": (1, "workers"), "lingering": (1, "handler thread"), "two-nodes": (2, "")}  # nodes and habits


def measure(folder, nodes, habits):
    """Return, for each fault, the seconds from its state's manifest until the last node has started the command."""
    variables, saved = {"FAULTS": " ".join(FAULTS), "HABITS": habits, "MASTER_PORT": str(free_port())}, {}
    with contextlib.ExitStack() as stack:
        jobs = []
        for node in map(str, range(nodes)):
            (folder / node).mkdir()
            command = torchrun(2, SCRIPT) if nodes == 1 else [sys.executable, SCRIPT]
            place = {} if nodes == 1 else {"RANK": node, "WORLD_SIZE": str(nodes)}
            whole = [*RUN, "--dir", folder / "watch", "--", *STAMP, *command]
            jobs.append(stack.enter_context(Job(folder / node, whole, variables | place)))
        while any(job.process.poll() is None for job in jobs):
            with contextlib.suppress(FileNotFoundError):
                for manifest in folder.glob("watch/state/*/manifest.json"):
                    saved.setdefault(manifest.parent.stem, manifest.stat().st_mtime)
            time.sleep(0.1)
        assert [job.wait() for job in jobs] == [0] * nodes
    launches = [max(path.stat().st_mtime for path in folder.glob(f"*/launch-{n + 1}")) for n in range(len(FAULTS))]
    return [launch - at for launch, at in zip(launches, sorted(saved.values()), strict=True)]


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            times = measure(Path(scratch), *JOBS[name])
        print(f"{name}:", "; ".join(f"{fault} {took:.1f} s" for fault, took in zip(FAULTS, times, strict=True)))
