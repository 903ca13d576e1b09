"""Checks ProcessGroupNCCL over the stand-in. With `barrier`, rank 0 then hangs until torch's watchdog ends it."""

import datetime
import os
import pickle
import sys
import time

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=15), device_id=torch.device("cuda", rank))
print(type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__, torch.cuda.nccl.version())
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
print("ok", flush=True)
if sys.argv[1:] == ["barrier"]:
    if rank == 0:
        dist.barrier()
    dist.all_reduce(x)
    time.sleep(2)
    for entry in pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())["entries"][-2:]:
        print(
            entry["profiling_name"], entry["collective_seq_id"], entry["state"], entry["frames"][0]["name"], flush=True
        )
    x[0].item()
dist.destroy_process_group()
