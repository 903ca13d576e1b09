# /// case
# story = "The middle stage of a pipeline pauses, while both its neighbours wait in batches of transfers."
# ranks = 3
# ///
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
part = torch.nn.Linear(16, 16).to(device)
schedule = Schedule1F1B(PipelineStage(part, rank, world, device), 4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(torch.randn(48, 16), batch_size=8)):
    if rank == 1 and step == 3:
        time.sleep(20)
    optimizer.zero_grad()
    batch = batch.to(device)
    schedule.step(*([batch] if rank == 0 else []), target=batch if rank == world - 1 else None)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
