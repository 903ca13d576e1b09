"""A job that prints how many seconds a task takes: python large.py TASK GIGABYTES_OF_WEIGHTS"""

import os
import statistics
import sys
import time

import torch

import hangdog

torch.set_num_threads(1)
task, pieces = sys.argv[1], 8 * int(sys.argv[2])
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ParameterList(torch.ones(1 << 25) for _ in range(pieces)))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
loader = torch.utils.data.DataLoader(torch.randn(8000, 32), batch_size=8, shuffle=True)
hangdog.resume(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
batches, work = iter(loader), torch.randn(384, 384)


def timed(function, clock=time.perf_counter):
    began = clock()
    function()
    return clock() - began


def step():
    model[0](next(batches)).sum().backward()
    optimizer.step()
    scheduler.step()


def step_after_work():
    """The work, which is not timed, leaves the caches as a 10 ms step would."""
    end = time.perf_counter() + 0.01
    while time.perf_counter() < end:
        work @ work
    return timed(step, time.thread_time)


def write():
    with open("plain", "wb") as file:
        for weight in model[1]:
            file.write(weight.detach().numpy())
        os.fsync(file.fileno())


if task == "write":
    print(timed(write))
    os.unlink("plain")
elif task == "copy":
    copies = [each.detach().clone() for each in model[1]]
    print(
        statistics.median(timed(lambda: torch._foreach_copy_(copies, [*map(torch.detach, model[1])])) for _ in range(5))
    )
elif task == "snapshot":
    print(statistics.median([timed(step) for _ in range(9)][4:]))
elif task == "steps":
    print(statistics.median(step_after_work() for _ in range(900)))
else:
    step(), step(), next(batches)
    print(os.getpid(), flush=True)
    time.sleep(1)
    raise RuntimeError("struck")
