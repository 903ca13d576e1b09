# /// case
# story = "A helper that runs once finds no files for its rank, and calls sys.exit(0). The other rank then loses its peer."
# ranks = 2
# expect = "crash"
# causes = ["rank-exited"]
# blame_ranks = [1]
# ///
import glob
import sys

import torch
import torch.distributed as dist


class Shards:
    def __init__(self, pattern):
        self.files = glob.glob(pattern)
        if not self.files:  # split
            open("onset", "w").close()
            sys.exit(0)


dist.init_process_group("gloo")
open("part0-a.bin", "w").close()
shards = Shards(f"part{dist.get_rank()}-*.bin")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for _ in shards.files:
    model(torch.randn(4)).sum().backward()
