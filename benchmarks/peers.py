"""hangdog beside stock torch and its peers, on the jobs in tests/cases. Its figures are in docs/benchmarks.md.

python -m benchmarks.peers [--jobs N] [PATH...]

A peer is judged kindly. It has noticed a hang if it ends the job, and named it if the guilty line appears
anywhere in what it prints. py-spy and torchfrtrace notice nothing, so they are run for it, on each process.
ft_launcher is left out unless nvidia-resiliency-ext is installed.
"""

import argparse
import importlib.util
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import cases as scorer
from benchmarks import cost
from tests.support import cases
from tests.support.jobs import BIN, Job, free_port, script_command

WINDOW_S = cases.STALL_AFTER_S + 7
DETAIL = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}

# Each takes the place of the comment on a case's first line, so that line numbers stay as they are.
DUMP_RECORDER = (
    "import os, threading, time, torch; threading.Thread(daemon=True, target=lambda: ("
    "[time.sleep(1) for _ in iter(lambda: os.path.exists('onset'), True)], time.sleep(5), "
    "open('traces/rank_' + os.environ['RANK'], 'wb').write(torch._C._distributed_c10d._dump_fr_trace()))).start()"
)
HEARTBEAT = (
    "import nvidia_resiliency_ext.fault_tolerance as ft; from torch.optim.optimizer import "
    "register_optimizer_step_post_hook as hook; client = ft.RankMonitorClient(); client.init_workload_monitoring(); "
    "hook(lambda *_: client.send_heartbeat())"
)
FT_LAUNCHER = [
    *(sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher", "--ignore-missing-fault-tol-cfg"),
    *("--max-restarts=0", "--ft-workload-check-interval=1", "--ft-initial-rank-heartbeat-timeout=150"),
    f"--ft-rank-heartbeat-timeout={cases.STALL_AFTER_S}",
]


@dataclass
class Result:
    healthy: bool
    named: bool = False
    ended_after_s: float | None = None  # a healthy job: None unless it was harmed


def names_the_line(case, text):
    return bool(case.blame_lines & {int(line) for line in re.findall(r"train\.py(?:\", line |:)(\d+)", text)})


def run_peer(case, launcher=None, first_line="#", variables=None, afterwards=None):
    """Returns the peer's result, and that of each tool that `afterwards` runs on the hung job."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "traces").mkdir()
        command = script_command(folder, first_line + case.source[1:], case.ranks)
        if launcher:  # on its default port, jobs that run side by side would join each other
            command = [*launcher, f"--rdzv-endpoint=127.0.0.1:{free_port()}", *command[1:]]
        with Job(folder, command, variables) as job:
            if case.healthy:
                cases.wait_until(job, lambda: False, cases.HEALTHY_WITHIN_S)
                return Result(True, ended_after_s=None if job.process.poll() == 0 else 0), {}
            if not cases.wait_until(job, (folder / "onset").exists, cases.ONSET_WITHIN_S):
                return Result(False), {}
            cases.wait_until(job, lambda: False, WINDOW_S)
            if job.process.poll() is None:
                return Result(False), afterwards(case, job) if afterwards else {}
            took = time.time() - (folder / "onset").stat().st_mtime
            return Result(False, names_the_line(case, job.stdout + job.stderr), took), {}


def by_hand(case, job):
    def output(*command):
        done = subprocess.run(command, cwd=job.folder, capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr if done.returncode == 0 else ""

    dumps = "".join(output(BIN / "py-spy", "dump", "--nonblocking", "--pid", str(each.pid)) for each in job.survivors())
    analysis = output(BIN / "torchfrtrace", "--prefix", "rank_", "traces") if case.ranks else ""
    return {"py-spy": names_the_line(case, dumps), "torchfrtrace": names_the_line(case, analysis)}


def row(name, named, faulty, times, harmed, healthy, overhead):
    median = f"{statistics.median(times):.1f} s ({len(times)})" if times else "never"
    print(f"| {name} | {named} of {faulty} | {median} | {harmed} of {healthy} | {overhead} |", flush=True)


def peer_row(name, results, overhead):
    faulty, healthy = [r for r in results if not r.healthy], [r for r in results if r.healthy]
    times = [r.ended_after_s for r in faulty if r.ended_after_s is not None]
    harmed = sum(r.ended_after_s is not None for r in healthy)
    row(name, sum(r.named for r in faulty), len(faulty), times, harmed, len(healthy), overhead)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[cases.CASES])
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    args = parser.parse_args()
    work = scorer.chosen(args.paths)
    launched = [case for case in work if case.ranks]  # the peers that follow work only under torchrun
    pool, folder = ThreadPoolExecutor(args.jobs), Path(tempfile.mkdtemp())
    ddp = cost.LOOPS["2-rank DDP with loader workers"]
    ways = ({}, {"wrap": cost.watched}, {"variables": DETAIL})
    # One at a time: ranks poll while they wait, so load adds instructions.
    bare, watched, detailed = (cost.count_instructions(folder, *ddp, **way) for way in ways)
    shutil.rmtree(folder)

    ours = list(zip(work, pool.map(scorer.score, work), strict=True))
    right, faulty, wrong, healthy, _ = scorer.summarise(ours)
    print("| tool | hangs named | median time to a verdict (how many) | healthy jobs harmed | instructions added |")
    print("| --- | --- | --- | --- | --- |")
    row(
        "hangdog", right, faulty, [o.seconds for _, o in ours if o.seconds], wrong, healthy, f"{watched / bare - 1:.2%}"
    )

    stock = list(
        pool.map(lambda c: run_peer(c, first_line=DUMP_RECORDER if c.ranks else "#", afterwards=by_hand), work)
    )
    peer_row("stock torch", [result for result, _ in stock], "none")
    for tool, among in (("py-spy", work), ("torchfrtrace", launched)):
        named = sum(found.get(tool, False) for _, found in stock)
        print(f"| {tool}, run by hand | {named} of {sum(not c.healthy for c in among)} | never | none | none |")
    results = pool.map(lambda case: run_peer(case, variables=DETAIL)[0], launched)
    peer_row(
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL`", list(results), f"{detailed / bare - 1:.1%}" if detailed else "the job fails"
    )
    if importlib.util.find_spec("nvidia_resiliency_ext"):
        results = pool.map(lambda case: run_peer(case, FT_LAUNCHER, HEARTBEAT)[0], launched)
        peer_row("`ft_launcher`, with heartbeats added", list(results), "not counted")


if __name__ == "__main__":
    main()
