"""What the remedies save and cost, for docs/benchmarks.md. From the root: python -m benchmarks.recovery [PART...]"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.remedy import nights
from tests.remedy.programs.faults import DEATHS, HANGS
from tests.remedy.whole_jobs import chaos
from tests.support.jobs import HANGDOG

LARGE = [sys.executable, str(Path(__file__).with_name("jobs") / "large.py")]
SAVE_STEPS = 8
NEEDS = {"zero": "deepspeed", "trainer": "transformers", "lightning": "lightning", "accelerate": "accelerate"}


def describe(strikes, costs):
    pairs = sorted(zip(strikes, costs, strict=True), key=lambda pair: nights.ENDINGS.index(pair[0][0]))
    return "; ".join(f"{s[0]} ({s[3]}): {steps} steps, {seconds:.1f} s" for s, (steps, seconds) in pairs)


def matrix(folder, gpu=False, stacks=(), seed=0):
    for stack in stacks or (nights.GPU_STACKS if gpu else nights.STACKS):
        needed = next((name for prefix, name in NEEDS.items() if stack.startswith(prefix)), "torch")
        if not importlib.util.find_spec(needed):
            print(f"{stack}: not run, as {needed} is not installed", flush=True)
            continue
        (own := folder / stack).mkdir()
        ranks = 3 if stack == "three" else 2
        strikes = nights.plan(seed=100 * seed + nights.GPU_STACKS.index(stack), ranks=ranks, gpu=gpu)
        night = nights.night(own, stack, strikes, ranks=ranks, gpu=gpu)
        print(f"{stack}: exact: {night.is_exact}; {describe(strikes, night.costs)}{lead_of(night)}", flush=True)


def lead_of(night):
    leads = [lead for log in night.logs for lead in nights.values(log, "ahead")]
    return f"; Python was {min(leads)} to {max(leads)} steps ahead" if leads else ""


def preemptions(folder, gpu=False, count=20):
    """TERM comes at a seeded time within 0.8 s of a step, and so anywhere in the next."""
    strikes = [["late preemption", number % 2, 2 + 6 * number, "forward"] for number in range(count)]
    night = nights.night(folder, "fsdp2", strikes, flags=["--resume"], gpu=gpu)
    saves = (night.folder / "stderr.txt").read_text().count("Saved step")
    again = max(steps for steps, _ in night.costs)
    print(f"{saves} of {count} saved; exact: {night.is_exact}; at most {again} steps again{lead_of(night)}")


def pretrained(folder):
    strikes = nights.plan(seed=0, endings=(nights.ENDINGS * 3)[:10])
    night = nights.night(folder, "distilgpt2", strikes)
    curves = [nights.values(each.logs[0], "history")[-1] for each in (night, night.clean)]
    print(f"same weights: {night.is_exact}; same {len(curves[1])} losses: {curves[0] == curves[1]}")
    print(describe(strikes, night.costs))


def trainer(folder):
    """The Trainer under torchrun: with hangdog, and with its own checkpoints and torchrun's restarts."""
    strikes = [["exception", 1, 11, "forward"], ["kill", 0, 21, "accumulation"], ["hang", 1, 30, "forward"]]
    ours = nights.run(folder / "ours", "trainer", 8, strikes, [*nights.NIGHT, "30s"], launcher=["--max-restarts=0"])
    print("hangdog:", describe(strikes, nights.costs(ours, strikes)), flush=True)
    settings = {"SAVE_STEPS": str(SAVE_STEPS), "OWN_RESUME": "1", "TIMEOUT_S": "30"}
    settings["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or new ranks read the addresses of the old ones
    launcher = ["--max-restarts=3", "--standalone", "--local-addr=127.0.0.1"]
    theirs = nights.run(folder / "theirs", "trainer", 8, strikes, launcher=launcher, **settings)
    print("its own checkpoints:", describe(strikes, nights.costs(theirs, strikes)))


def heal(folder):
    run = chaos(folder / "chaos", 100, 20).result
    same = run["batches"] == chaos(folder / "clean", 0, 0).result["batches"]
    print(f"same batches: {same}; repeated random draws: {run['repeats']}; leaks: {run['leaks']}")
    for name, kinds in {"any death": DEATHS, **{kind: [kind] for kind in HANGS}}.items():
        lost = [seconds for kind, seconds in run["lost"] if kind in kinds]
        print(f"{name}: {len(lost)} faults, median {statistics.median(lost):.1f} s, worst {max(lost):.1f} s")


def seconds(folder, task, size, *flags):
    watcher = [HANGDOG, "run", "--dir", "watch", *flags, "--"] if flags else []
    return float(subprocess.run([*watcher, *LARGE, task, str(size)], cwd=folder, capture_output=True).stdout)


def write(folder):
    for number in range(3):
        plain, root = seconds(folder, "write", 2), folder / str(number)
        command = [HANGDOG, "run", "--dir", root, "--resume", "--", *LARGE, "fail", "2"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            rank, began = psutil.Process(int(job.stdout.readline())), None
            before = peak = rank.memory_info().rss
            while not (manifests := list(root.glob("state/*/manifest.json"))):
                began = began or (time.time() if (root / "state").exists() else None)
                peak = max(peak, rank.memory_info().rss)
                time.sleep(0.02)
        took = json.loads(manifests[0].read_text())["time"] - began
        print(f"2 GB: {took:.2f} s, {took / plain:.2f} times a plain write; {(peak - before) >> 20} MB more memory")


def snapshot(folder):
    plain, pause = seconds(folder, "copy", 2), seconds(folder, "snapshot", 2, "--snapshot-every", "1")
    print(f"a snapshot of 2 GB: {pause:.2f} s, {pause / plain:.2f} times a plain copy")


def steps(folder):
    added = [seconds(folder, "steps", 0, "--resume") - seconds(folder, "steps", 0) for _ in range(3)]
    usual = statistics.median(added)
    print(f"--resume adds {usual * 1e6:.0f} µs to a step ({usual / 0.01:.1%} of 10 ms)")


if __name__ == "__main__":
    on_any = (matrix, preemptions)
    parts = {part.__name__: part for part in (*on_any, pretrained, trainer, write, snapshot, steps, heal)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--gpu", action="store_true", help="run matrix and preemptions on the stand-in GPUs")
    parser.add_argument("--stack", action="append", choices=nights.GPU_STACKS, help="only this row of the matrix")
    parser.add_argument("--seed", type=int, default=0, help="of the matrix's faults")
    args = parser.parse_args()
    allowed = [part.__name__ for part in on_any] if args.gpu else list(parts)
    if unknown := [name for name in args.parts if name not in allowed]:
        parser.error(f"{unknown[0]} is not one of {', '.join(allowed)}")
    options = {"matrix": {"gpu": args.gpu, "stacks": args.stack, "seed": args.seed}, "preemptions": {"gpu": args.gpu}}
    for name in args.parts or allowed:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), **options.get(name, {}))
