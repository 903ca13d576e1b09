"""The job of `make demo-gpu`. At its first attempt, rank 1 alone calls a barrier."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import hangdog

rank = int(os.environ["RANK"])
has_a_bug = os.environ["HANGDOG_ATTEMPT"] == "0"
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(rank)
loader = DataLoader(torch.randn(160, 16), batch_size=8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

done = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
for step, batch in enumerate(loader, done + 1):
    if rank == 1 and step == 11 and has_a_bug:
        dist.barrier()
    optimizer.zero_grad()
    loss = model(batch.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    value = loss.item()
    if rank == 0 and step % 5 == 0:
        print(f"step {step} loss {value:.4f}", flush=True)
dist.destroy_process_group()
