# /// case
# story = "A context manager lowers a side group's time-out to 11 s while rank 0 issues an asynchronous all-reduce, and restores it before the wait. The operation keeps the short limit, and rank 0 then joins rank 1 in DDP."
# ranks = 2
# expect = "healthy"
# ///
import contextlib
import datetime
import time

import torch
import torch.distributed as dist


@contextlib.contextmanager
def best_effort(group, seconds):
    group.set_timeout(datetime.timedelta(seconds=seconds))
    yield
    group.set_timeout(datetime.timedelta(minutes=30))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
metrics = dist.new_group(backend="gloo")
for step in range(30):
    if step == 20 and dist.get_rank() == 0:
        with best_effort(metrics, 11):
            work = dist.all_reduce(torch.ones(1), group=metrics, async_op=True)
            time.sleep(0.2)  # local logging overlaps with it
        try:
            work.wait()
        except RuntimeError:
            print("metrics skipped", flush=True)
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    print(f"step {step}", flush=True)
dist.destroy_process_group()
