# /// case
# story = "Ranks issue asynchronous work on two groups in different orders, and both wait for a slow third."
# ranks = 3
# ///
import os
import time

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl")
optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], lr=0.01)
first, second = dist.new_group([0, 1, 2]), dist.new_group([0, 1])
for step in range(3):
    optimizer.step()
    if rank == 2 and step == 1:
        time.sleep(20)
    groups = [[first, second], [second, first], [first]][rank]
    values = {group: torch.ones(8, device=device) for group in groups}
    for work in [dist.all_reduce(values[group], group=group, async_op=True) for group in groups]:
        work.wait()
    assert values[first][0].item() == 3
dist.destroy_process_group()
