"""What watching costs, paired against the bare job in one run.

python -m benchmarks.cost [instructions] [sampling] [pauses] [startup] [supervisor] [looks] [traceml]

Counting instructions needs valgrind and a C compiler. `traceml` runs only if it is named, and needs traceml-ai.
"""

import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from hangdog.collect.kernel import procfs
from hangdog.collect.look import JobReader
from hangdog.collect.probe_client.injection import injecting, probe_folder
from tests.support.jobs import HANGDOG, Job, free_port, wait_for
from tests.support.stacks import OFFLINE

JOBS = Path(__file__).with_name("jobs")
TRAIN = [sys.executable, str(JOBS / "train.py")]
STEPS = 100
COUNTER = """
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; }
void stop(void) { CALLGRIND_STOP_INSTRUMENTATION; }
"""


def two_ranks(command):
    variables = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} GLOO_SOCKET_IFNAME=lo"
    return ["env", *variables.split(), "sh", "-c", 'RANK=1 "$@" & RANK=0 "$@"; wait', "sh", *command]


def watched(command, folder):
    return [HANGDOG, "run", "--dir", str(folder / "watch"), "--stall-after", "1h", "--", *command]


def count_instructions(folder, arguments, ranks=1, wrap=lambda command, folder: command, variables=None):
    """Of the job's main threads, between the end of its warm-up and its last step. Other threads go by the clock."""
    library = folder / "counter.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=COUNTER, text=True, check=True)
    counts = Path(tempfile.mkdtemp(dir=folder))
    command = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={counts}/%p"]
    command += ["--separate-threads=yes", *TRAIN, *arguments]
    environment = os.environ | {"START_COUNTING": str(library), "PYTHONHASHSEED": "0"} | (variables or {})
    command = wrap(two_ranks(command) if ranks > 1 else command, folder)
    subprocess.run(command, env=environment, check=True, capture_output=True)
    texts = (file.read_text() for file in counts.glob("*-01"))
    return sum(int(total) for text in texts for total in re.findall(r"(?m)^totals: (\d+)", text))


def under_traceml(command, folder):
    """Return the command under TraceML's launcher, whose torchrun is given valgrind's Python as its own."""
    script = command.index(TRAIN[1])
    (python := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(command[:script])} "$@"\n')
    python.chmod(0o700)
    launcher = ["traceml", "run", f"--logs-dir={folder}/logs", command[script], "--args", *command[script + 1 :]]
    return [*OFFLINE, "env", f"PYTHON_EXEC={python}", *launcher, "--traceml"]


def added(bare, probed):
    return f"{probed / bare - 1:+.2%} instructions ({bare / STEPS / 1e6:.1f} million a step bare)"


LOOPS = {"1 ms steps": ([str(STEPS)], 1), "2-rank DDP with loader workers": ([str(STEPS), "--workers", "1"], 2)}


def instructions(folder):
    for name, (arguments, ranks) in LOOPS.items():
        bare, probed = (count_instructions(folder, arguments, ranks, *wrap) for wrap in ([], [watched]))
        print(f"{name}: {added(bare, probed)}", flush=True)


def sampling(folder, seconds=20):
    """The CPU time of the probe's thread in the first minute of training, when stacks are sampled most often."""
    with Job(folder, watched([*TRAIN, "30000"], folder)) as job:
        wait_for(lambda: any(b'"running"' in file.read_bytes() for file in folder.glob("watch/status/*.json")))
        trainer = max(job.survivors(), key=lambda process: process.memory_info().rss)
        tid = procfs.thread_ids(trainer.pid)[1]  # The probe starts its thread before the job can start any.
        before = int(procfs.read(f"/proc/{trainer.pid}/task/{tid}/schedstat").split()[0])
        time.sleep(seconds)
        used_s = (int(procfs.read(f"/proc/{trainer.pid}/task/{tid}/schedstat").split()[0]) - before) / 1e9
    print(f"sampling stacks: {used_s / seconds:.2%} of a core")


def traceml(folder):
    bare = count_instructions(folder, [str(STEPS)])
    for name, wrap in (("hangdog", watched), ("TraceML", under_traceml)):
        print(f"1 ms steps under {name}: {added(bare, count_instructions(folder, [str(STEPS)], 1, wrap))}", flush=True)


def pauses(folder):
    """Rank 1 waits for rank 0 through each step and a long pause, which is when hangdog looks."""
    command = [*TRAIN, "6", "--step-s", "5", "--pause-s", "60"]
    runs = [two_ranks(command), watched(two_ranks(command), folder)]
    bare, probed = (
        float(run.communicate()[0]) for run in [subprocess.Popen(each, stdout=subprocess.PIPE) for each in runs]
    )
    print(f"5 s steps and a 60 s pause: {probed / bare - 1:+.2%} wall time ({bare:.2f} s bare)")


def startup(folder):
    def cpu_s(environment):
        process = subprocess.Popen([sys.executable, "-c", "pass"], env=environment)
        usage = os.wait4(process.pid, 0)[2]
        process.returncode = 0
        return usage.ru_utime + usage.ru_stime

    with probe_folder() as probes:
        extra = [cpu_s(injecting(probes, os.environ)) - cpu_s(os.environ) for _ in range(100)]
    print(f"start-up: {statistics.median(extra) * 1000:+.1f} ms of CPU per Python process (median of 100 pairs)")


def supervisor(folder):
    samples = []
    with psutil.Popen(watched([sys.executable, str(JOBS / "crowd.py")], folder), stdout=subprocess.PIPE) as run:
        for _ in run.stdout:
            samples.append((time.monotonic(), sum(run.cpu_times()[:2]), run.memory_info().rss / 1e6, run.num_fds()))
    (began, used, *_), (ended, total, *_) = samples[1], samples[-1]
    print(f"supervisor: {(total - used) / (ended - began):.2%} of a core")
    print("  MB at each tenth:", *(f"{sample[2]:.1f}" for sample in samples))
    print("  descriptors:", *(sample[3] for sample in samples))


def looks(folder, count=5000):
    """Every look is the most intrusive kind that a job gets while its probe answers."""
    busy, stop = [sys.executable, str(JOBS / "busy.py")], folder / "stop"
    answered = 0
    with probe_folder() as probes:
        reader = JobReader("node", probes, time.time(), outside=())
        job = subprocess.Popen([*busy, stop], env=injecting(probes, os.environ), stdout=subprocess.PIPE, text=True)
        job.stdout.readline()
        for _ in range(count):
            snapshot = reader.look([job.pid, *procfs.descendants(job.pid)], thorough=True)
            answered += snapshot.processes[0].probe == "answered"
        stop.touch()
        result = job.communicate()[0].split()
    bare = subprocess.check_output([*busy, result[0]], text=True).split()[1:]
    print(
        f"looks: {answered} of {count} answered over {result[0]} steps; exit {job.returncode}; same weights: "
        f"{result == bare}"
    )
    return job.returncode == 0 and result == bare and answered > 0


if __name__ == "__main__":
    measures = {each.__name__: each for each in (instructions, sampling, pauses, startup, supervisor, looks)}
    for chosen in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            (measures | {"traceml": traceml})[chosen](Path(scratch))
