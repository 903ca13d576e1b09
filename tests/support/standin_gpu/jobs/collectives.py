"""Checks the results of torch's NCCL backend over the stand-in."""

import os

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
x = torch.full((1 << 20,), rank + 1.0, device="cuda")
dist.all_reduce(x)
assert x.unique().item() == world * (world + 1) / 2
names = [None] * world
dist.all_gather_object(names, f"rank {rank}", group=dist.new_group())
assert names == [f"rank {each}" for each in range(world)]
out, got = torch.tensor([rank], device="cuda"), torch.tensor([-1], device="cuda")
ring = [dist.P2POp(dist.isend, out, (rank + 1) % world), dist.P2POp(dist.irecv, got, (rank - 1) % world)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert got.item() == (rank - 1) % world
dist.barrier()
dist.destroy_process_group()
