# /// case
# story = "Rank 0 stops early, destroys its process group and begins a long export. Its model keeps the connections open, so rank 1 waits."
# ranks = 2
# expect = "hang"
# causes = ["rank-exited"]
# blame_ranks = [0]
# must_say = ["destroyed its process group"]
# ///
import time

import torch
import torch.distributed as dist


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(40):
        model(torch.randn(4)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0 and step == 20:  # split
            open("onset", "w").close()
            break


dist.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)))
dist.destroy_process_group()
time.sleep(60)
