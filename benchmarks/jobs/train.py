"""A small training loop for the cost benchmarks. Prints the seconds that its measured steps took.

train.py STEPS [--workers N] [--step-s SECONDS] [--pause-s SECONDS] [--traceml]; DDP where there are several ranks.
"""

import argparse
import contextlib
import ctypes
import os
import time

import torch
import torch.distributed as dist

WARM_STEPS = 950  # These are empty. Weights are sampled at each power of two until then, and at 1,024 in the count.

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--pause-s", type=float, default=0)
parser.add_argument("--traceml", action="store_true", help="mark the steps as TraceML needs")
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128))
if os.environ.get("WORLD_SIZE", "1") != "1":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
leads = os.environ.get("RANK", "0") == "0"
clock = 0.0
marking = contextlib.nullcontext
if args.traceml:
    import traceml_ai

    traceml_ai.init(mode="auto")
    marking = traceml_ai.trace_step


def train(steps):
    global clock
    for batch in torch.utils.data.DataLoader(torch.randn(steps * 32, 128), batch_size=32, num_workers=args.workers):
        with marking(model):
            optimizer.zero_grad()
            model(batch).pow(2).mean().backward()
            optimizer.step()
        clock += 0.001
        if args.step_s and leads:
            time.sleep(args.step_s)


train(2)
if counter := os.environ.get("START_COUNTING"):
    # Under valgrind a step takes a second, and what is done once a second would be counted at every step.
    clock, time.monotonic = time.monotonic(), lambda: clock
    optimizer.zero_grad()
    for _ in range(WARM_STEPS):
        optimizer.step()
        clock += 0.001
    ctypes.CDLL(counter).start()
began = time.perf_counter()
train(args.steps)
if args.pause_s and leads:
    time.sleep(args.pause_s)
if dist.is_initialized():
    dist.barrier()
took = time.perf_counter() - began
if counter:
    ctypes.CDLL(counter).stop()
if leads:
    print(took)
