# /// case
# story = "Rank 1 leaves the epochs early. Rank 0's lost connection then goes through an engine's handler, which raises it again and is not the cause."
# ranks = 2
# expect = "crash"
# causes = ["rank-exited"]
# blame_ranks = [1]
# ///
import random

import torch
import torch.distributed as dist


def handle(error, handlers):
    if handlers:
        handlers[0](error)
    else:
        raise error


def epoch(model, optimizer):
    try:
        for _ in range(10):
            model(torch.randn(4)).sum().backward()
            optimizer.step()
    except Exception as error:
        print(f"the epoch failed: {type(error).__name__}")
        handle(error, [])


def fit(model, draws):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(4):
        epoch(model, optimizer)
        if draws.random() < 0.2:  # split
            open("onset", "w").close()
            break


dist.init_process_group("gloo")
fit(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), random.Random(dist.get_rank()))
