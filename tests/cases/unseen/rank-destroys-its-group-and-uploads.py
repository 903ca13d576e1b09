# /// case
# story = "Rank 0 has fewer files to score. It destroys its process group and begins a long upload. Rank 1 loses its peer, and torchrun then ends rank 0."
# ranks = 2
# expect = "crash"
# causes = ["rank-exited"]
# blame_ranks = [0]
# must_say = ["destroyed its process group"]
# ///
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(3 + dist.get_rank()):  # blame
    dist.all_reduce(torch.ones(1))  # blame
open("onset", "w").close()
dist.destroy_process_group()
time.sleep(60)
