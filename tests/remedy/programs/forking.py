"""Starts ranks with torch.multiprocessing, forked after the imports, which takes a third of torchrun's time."""

import importlib
import os
import runpy
import sys

import torch._dynamo
import torch.multiprocessing

world, *sys.argv = sys.argv[1:]
IMPORTS = {
    "trainer": "transformers.trainer",
    "distilgpt2": "transformers.trainer",
    "zero": "deepspeed",
    "lightning": "lightning",
    "accelerate": "accelerate",
}


def rank(number):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    runpy.run_path(sys.argv[0], run_name="__main__")


for stack, module in IMPORTS.items():
    if sys.argv[1].startswith(stack):
        importlib.import_module(module)
os.environ.update(LOCAL_SIZE=world, OMP_NUM_THREADS="1")
torch.multiprocessing.start_processes(rank, nprocs=int(world), start_method="fork")
