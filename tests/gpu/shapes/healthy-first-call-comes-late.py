# /// case
# story = "Rank 1 comes late to the first call on a group whose communicator is made only then."
# ranks = 2
# ///
import os
import time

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
    if step == 10:
        time.sleep(20 * rank)
        dist.all_reduce(x, group=metrics)
dist.destroy_process_group()
