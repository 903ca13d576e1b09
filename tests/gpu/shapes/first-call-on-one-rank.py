# /// case
# story = "Rank 0 alone makes the first call on a group whose communicator is made only then."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# blame_ranks = [0]
# ///
import os
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
optimizer = torch.optim.SGD([torch.zeros(1, device="cuda", requires_grad=True)], lr=0.01)
options = dist.ProcessGroupNCCL.Options()
if hasattr(options, "lazy_init"):  # Up to torch 2.14, every group is lazy.
    options.lazy_init = True
metrics = dist.new_group(pg_options=options)
x = torch.ones(8, device="cuda")
for step in range(20):
    dist.all_reduce(x)
    optimizer.step()
    x[0].item()
    if rank == 0 and step == 10:
        Path("onset").touch()
        dist.all_reduce(x, group=metrics)  # blame
