"""Strikes three trainers from PyPI under `--resume`, and compares what they produce with an undisturbed run.

From the root: `make bench-trainers`, or python -m benchmarks.trainers [TRAINER...] [--keep FOLDER]. It installs them
into the running environment, which needs uv and PyPI's own build of torch.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.jobs import BIN, HANGDOG, Job

RELEASES = {
    "trl": "trl==1.21.0",
    "litgpt": "litgpt==0.5.13",
    "open_clip": "open_clip_torch[training]==4.3.0",
    "ignite": "pytorch-ignite==0.5.5",
    "torchtnt": "torchtnt==0.2.4",
}
RESUMED = ("trl", "litgpt", "open_clip")  # The others serve only the mutation benchmark.
JOB = Path(__file__).with_name("jobs") / "real_trainers.py"
STRIKES = {"kill": 11, "exception": 13, "term": 9}  # the steps that are finished by then
# A single rank has no replica, so a kill takes it back to a snapshot, or else to a checkpoint of its own.
FLAGS = ["--resume", "--on-hang", "restart", "--snapshot-every", "5"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}


def install():
    # torchtnt imports pkg_resources, which later releases of setuptools lack.
    wanted = [f"torch=={version('torch')}", "tensorboard", "setuptools<80", *RELEASES.values()]
    subprocess.run([BIN / "uv", "pip", "install", "--quiet", "--python", sys.executable, *wanted], check=True)


def run(folder, trainer, strike=""):
    """Return the job's exit status, what it has produced, and its resumes. After TERM it is run again."""
    folder.mkdir(parents=True)
    watcher = [HANGDOG, "run", "--dir", "watch", *FLAGS, "--"] if strike else []
    environment = {**OFFLINE, "TORCH_COMPILE_DISABLE": "1", "STRIKE": f"{strike}@{STRIKES.get(strike)}"}
    for _ in range(2 if strike == "term" else 1):
        with Job(folder, [*watcher, sys.executable, str(JOB), trainer], environment) as job:
            status = job.process.wait(900)
            with (folder / "attempts.txt").open("a") as log:
                log.write(job.stderr)
    produced = json.loads((folder / "produced.json").read_text()) if status == 0 else {}
    if not strike:
        assert status == 0, (folder / "attempts.txt").read_text()[-4000:]
        return status, produced, []
    assert (folder / "struck").exists(), f"the job in {folder} was never struck"
    told = subprocess.run([HANGDOG, "status", "--json", "watch"], cwd=folder, capture_output=True, check=False)
    return status, produced, json.loads(told.stdout)["resumes"]


def compare(folder, trainer):
    _, expected, _ = run(folder / "clean", trainer)
    for strike in STRIKES:
        status, produced, resumes = run(folder / strike, trainer, strike)
        same = ", ".join(f"{key} {'same' if produced.get(key) == expected[key] else 'DIFFER'}" for key in expected)
        told = [f"after step {each['step']}: {'; '.join(each['differences']) or 'exact'}" for each in resumes]
        print(f"{trainer:10} {strike:10} exit {status}; {same}; resumes: {told}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", metavar="TRAINER", help=", ".join(RESUMED))
    parser.add_argument("--keep", type=Path, help="a new folder in which the runs stay")
    arguments = parser.parse_args()
    install()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.trainers or RESUMED:
            compare((arguments.keep or Path(scratch)).resolve() / name, name)
