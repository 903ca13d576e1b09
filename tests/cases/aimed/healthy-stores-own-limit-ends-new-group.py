# /// case
# story = "Rank 0 tries to form an optional group with the default time-out, and rank 1 does not take part. The store has its own limit of 11 s, so the attempt fails and rank 0 joins rank 1 in DDP."
# ranks = 2
# expect = "healthy"
# fools_a_guess = true
# ///
import datetime
import os

import torch
import torch.distributed as dist

os.environ["GLOO_ENABLE_STORE_V2_API"] = "1"
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=11))
for step in range(30):
    if step == 25 and dist.get_rank() == 0:
        try:
            dist.new_group([0, 1])
        except RuntimeError:
            print("going on without a metrics group")
    learn(torch.randn(4, 4))
dist.destroy_process_group()
