"""DDP on a disk that takes SECONDS to flush a shard. At step 3 of a run that began at 0, rank 1 strikes.

Arguments: SECONDS, and an ending that `strikes` knows. Without torchrun, it spawns two ranks itself.
"""

import os
import sys
import time
from pathlib import Path

import strikes
import torch

import hangdog


def slow_fsync(descriptor, stock=os.fsync):
    if ".shard" in os.readlink(f"/proc/self/fd/{descriptor}"):
        Path("flushing").touch()
        time.sleep(float(sys.argv[1]))
    stock(descriptor)


def train(rank):
    os.fsync = slow_fsync
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(torch.randn(6, 4))
    first = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    print("begins at", first, flush=True)
    for number, batch in zip(range(first, 6), loader, strict=True):
        if (first, number, rank) == (0, 3, 1):
            time.sleep(2)
            strikes.strike(sys.argv[2])
        model(batch).sum().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
