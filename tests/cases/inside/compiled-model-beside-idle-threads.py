# /// case
# story = "A compiled model has started Inductor's pool and a progress bar, and the ranks then wait in different groups."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = true
# ///
import os

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"

import torch
import torch.distributed as dist
from torch._inductor.async_compile import AsyncCompile
from tqdm import trange


def backend(graph, example_inputs):
    AsyncCompile.process_pool().submit(os.getpid).result()
    AsyncCompile.pool().submit(os.getpid).result()
    return graph.forward


dist.init_process_group("gloo")
net, other = torch.nn.Linear(4, 1), dist.new_group()
model, optimizer = torch.compile(net, backend=backend), torch.optim.SGD(net.parameters(), lr=0.1)
for step in trange(20):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
dist.barrier()
open("onset", "w").close()
dist.all_reduce(torch.ones(1), group=other if dist.get_rank() else None)  # blame
