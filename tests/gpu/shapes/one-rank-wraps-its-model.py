# /// case
# story = "Rank 0 alone wraps its model in DDP, whose check of the shapes then meets the other's gather of features."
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
model = torch.nn.Linear(8, 8).cuda()
dist.barrier()
Path("onset").touch()
if rank == 0:  # split
    model = torch.nn.parallel.DistributedDataParallel(model)
features = model(torch.ones(4, 8, device="cuda")).detach()
gathered = [torch.empty_like(features) for _ in range(2)]
dist.all_gather(gathered, features)
print(gathered[0].sum().item())
