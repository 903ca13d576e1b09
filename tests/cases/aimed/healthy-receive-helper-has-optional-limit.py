# /// case
# story = "A helper waits for an irecv with or without a limit, on one line. Rank 0 gives an optional message 11 s, rank 1 has none to send, and rank 0 then joins it in DDP."
# ranks = 2
# expect = "healthy"
# ///
import datetime

import torch
import torch.distributed as dist


def finish(work, limit=None):
    return work.wait(limit) if limit else work.wait()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
hints = dist.new_group(backend="gloo")
for step in range(30):
    if step == 20 and dist.get_rank() == 0:
        try:
            finish(dist.irecv(torch.zeros(1), src=1, group=hints), datetime.timedelta(seconds=11))
        except RuntimeError:
            print("no hint", flush=True)
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    print(f"step {step}", flush=True)
dist.destroy_process_group()
