# /// case
# story = "Rank 0 makes a group for the evaluator, rank 1, which is waiting for a command. The store barrier inside new_group logs a reminder every 10 s, and the job's handler for it sends stragglers the command to regroup."
# ranks = 2
# expect = "healthy"
# fools_a_guess = true
# ///
import logging
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

class CallStragglers(logging.Handler):
    def emit(self, record):
        if record.msg.startswith("Waiting in store based barrier"):
            dist.send(torch.ones(1), dst=1)


os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
if dist.get_rank() == 0:
    logger = logging.getLogger("torch.distributed.distributed_c10d")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(CallStragglers())
for step in range(30):
    if step == 25:
        if dist.get_rank() == 1:
            dist.recv(torch.zeros(1), src=0)
        evaluators = dist.new_group([1])
    learn(torch.randn(4, 4))
dist.destroy_process_group()
