"""A DDP job whose last rank fails once in each way that FAULTS names. HABITS names what makes a job slow to end."""

import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import hangdog

FAULTS, HABITS = os.environ["FAULTS"].split(), os.environ.get("HABITS", "").split()
STEPS_APART = 5

if __name__ == "__main__":
    dist.init_process_group("gloo")
    if "handler" in HABITS:  # It only takes note of TERM, as Lightning's does.
        signal.signal(signal.SIGTERM, lambda *_: None)
    if "thread" in HABITS:  # Python waits for it at exit.
        threading.Timer(20 if int(os.environ["HANGDOG_ATTEMPT"]) < len(FAULTS) else 0, print).start()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = torch.ones(STEPS_APART * (len(FAULTS) + 1), 2)
    loader = torch.utils.data.DataLoader(rows, num_workers=2 if "workers" in HABITS else 0)
    step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    for batch in loader:
        if step and not step % STEPS_APART and dist.get_rank() == 1 and not (mark := Path(f"struck-{step}")).exists():
            mark.touch()
            fault = FAULTS[step // STEPS_APART - 1]
            if fault == "exception":
                raise RuntimeError("struck")
            threading.Event().wait() if fault == "hang" else os.kill(os.getpid(), signal.SIGKILL)
        model(batch).sum().backward()
        optimizer.step()
        step += 1
    dist.destroy_process_group()
