# /// case
# story = "The last stage of a pipeline has fewer batches, and goes on to the closing barrier."
# ranks = 2
# causes = ["uneven-data"]
# provable = true
# blame_ranks = [1]
# ///
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo")
part = torch.nn.Linear(16, 16)
schedule = Schedule1F1B(PipelineStage(part, rank, world, torch.device("cpu")), 4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(torch.randn(64 if rank else 80, 16), batch_size=8)):
    optimizer.zero_grad()
    schedule.step(*([batch] if rank == 0 else []), target=batch if rank == world - 1 else None)
    optimizer.step()
Path("onset").touch()
dist.barrier()
