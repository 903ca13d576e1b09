"""Strikes one job several times, and compares it with an undisturbed run. For the tests and benchmarks/recovery.py."""

import json
import random
import signal
import sys
from types import SimpleNamespace

from tests.remedy.lab import PROGRAMS
from tests.support import standin_gpu
from tests.support.jobs import HANGDOG, Job, torchrun

NIGHT = ["--heal", "--resume", "--on-hang", "restart", "--max-restarts", "20", "--give-up-after"]
ENDINGS = ("hang", "exception", "kill", "preemption")
PLACES = ("forward", "accumulation", "updated", "validation", "epoch")
PER_EPOCH, SNAPSHOT_EVERY = 4, 2
STACKS = (
    "ddp",
    "fsdp2",
    "tensor",
    "pipeline",
    "zero1",
    "zero2",
    "zero3",
    "trainer",
    "trainer-fsdp2",
    "lightning",
    "accelerate",
)
GPU_STACKS = (*STACKS, "offload", "fp16", "three")  # FSDP2 with CPU offload; DDP with fp16, and on three ranks
FRAMEWORKS = ("trainer", "trainer-fsdp2", "lightning", "distilgpt2")
REPLICATED = ("ddp", "fp16", "three", "accelerate", "trainer", "lightning", "distilgpt2")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu", "TORCH_COMPILE_DISABLE": "1"}


def plan(seed, endings=ENDINGS, ranks=2, gpu=False):
    """One strike in each epoch, at a random rank, step and place. All places come up before any does again.

    On a GPU it is every third epoch, since DDP keeps Python from running ahead in its first ten batches.
    """
    chance = random.Random(seed)
    places = [place for _ in endings for place in chance.sample(PLACES, len(PLACES))]
    strikes = []
    for number, (ending, place) in enumerate(zip(chance.sample(endings, len(endings)), places, strict=False)):
        epoch = 3 * number + 2 if gpu else number
        within = PER_EPOCH if place in ("validation", "epoch") else chance.randrange(2, PER_EPOCH)
        strikes.append([ending, chance.randrange(ranks), epoch * PER_EPOCH + within, place])
    return strikes


def command(stack, ranks, launcher=()):
    script = PROGRAMS / ("frameworks.py" if stack in FRAMEWORKS else "stacks.py")
    if ranks > 1 and (launcher or stack == "ddp"):
        return [*torchrun(ranks)[:-1], *launcher, str(script), stack]
    forking = [str(PROGRAMS / "forking.py"), str(ranks)] if ranks > 1 else []
    return [sys.executable, *forking, str(script), stack]


def run(folder, stack, epochs, strikes=(), flags=None, ranks=2, launcher=(), wrapper=(), gpu=False, **variables):
    """Without `flags`, hangdog is left out. A job that is pre-empted is run again, as a scheduler would."""
    folder.mkdir()
    watcher = [] if flags is None else [HANGDOG, "run", "--dir", "watch", *flags, "--"]
    environment = {**QUIET, "STRIKES": json.dumps(strikes), "EPOCHS": str(epochs), **variables}
    if gpu:  # Ranks that are forked can use a GPU only if the imports have left CUDA alone.
        environment |= standin_gpu.environment(folder, gpus=ranks)
        environment.update(ON_GPU="1", PYTORCH_NVML_BASED_CUDA_CHECK="1", DS_ACCELERATOR="cuda")
    said = ""
    for _ in range(1 + sum("preemption" in ending for ending, *_ in strikes)):
        with Job(folder, [*watcher, *wrapper, *command(stack, ranks, launcher)], environment) as job:
            status = job.process.wait(1500)
            said += job.stderr
            assert status in (0, 1, -signal.SIGTERM, 128 + signal.SIGTERM)
    (folder / "stderr.txt").write_text(said)
    assert status == 0, said[-6000:]
    return read(folder, ranks)


def read(folder, ranks):
    logs = [list(map(json.loads, (folder / f"log-{rank}.jsonl").read_text().splitlines())) for rank in range(ranks)]
    return SimpleNamespace(folder=folder, logs=logs, weights=[values(log, "weights")[-1] for log in logs])


def values(log, key):
    return [entry[key] for entry in log if key in entry]


def costs(night, strikes):
    """For each strike, the steps done again, and the seconds until the job had begun again.

    A GPU's steps count as done when it has finished them, not when Python has queued them.
    """
    starts = [entry for entry in night.logs[0] if "resumed" in entry]
    found = []
    for number in range(len(strikes)):
        struck = float((night.folder / f"struck-{number}").read_text())
        start = next(entry for entry in starts if entry["time"] > struck)
        before = [entry for log in night.logs for entry in log if entry["time"] < start["time"]]
        reached = max(*values(before, "step"), strikes[number][2] + (strikes[number][3] == "updated"))
        if by_gpus := list(night.folder.glob(f"device-{number}-*")):
            reached = max(start["resumed"], *(int.from_bytes(path.read_bytes(), sys.byteorder) for path in by_gpus))
        found.append((reached - start["resumed"], start["time"] - struck))
    return found


def night(folder, stack, strikes, give_up_after="30s", flags=None, **options):
    """The struck run, with whether it ended with the weights of an undisturbed one."""
    snapshots = [] if stack in REPLICATED else ["--snapshot-every", str(SNAPSHOT_EVERY)]
    flags = flags or [*NIGHT, give_up_after, *snapshots]
    epochs = max(step for _, _, step, _ in strikes) // PER_EPOCH + (2 if options.get("gpu") else 1)
    clean = run(folder / "clean", stack, epochs, **options)
    struck = run(folder / "struck", stack, epochs, strikes, flags, **options)
    struck.clean = clean
    struck.is_exact, struck.costs = struck.weights == struck.clean.weights, costs(struck, strikes)
    return struck
