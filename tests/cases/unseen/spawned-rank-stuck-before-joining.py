# /// case
# story = "Under mp.spawn, the second process waits for a download that nobody started, so it never joins the group."
# ranks = 0
# causes = ["producer-gone"]
# blame_ranks = [1]
# ///
import os
import threading
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp


def train(index, size):
    downloaded = threading.Event()
    if index == 0:
        downloaded.set()
    Path("onset").touch()
    downloaded.wait()  # blame
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=index, world_size=size)
    dist.barrier()


if __name__ == "__main__":
    mp.spawn(train, args=(2,), nprocs=2)
