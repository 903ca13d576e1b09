# /// case
# story = "Rank 1 skips a sharded layer for one batch, so the ranks gather different layers."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# ///
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
mesh = init_device_mesh(device.type, (world,))
layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3)).to(device)
for layer in layers:
    fully_shard(layer, mesh=mesh)
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
for step in range(20):
    optimizer.zero_grad()
    x = torch.randn(8, 64, device=device)
    for depth, layer in enumerate(layers):
        if rank == 1 and step == 5 and depth == 2:
            Path("onset").touch()
            continue
        x = layer(x)
    x.square().mean().backward()
    optimizer.step()
