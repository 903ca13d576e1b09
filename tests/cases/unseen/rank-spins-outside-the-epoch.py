# /// case
# story = "Only rank 0 runs the epoch, and with it the count of epochs, so rank 1 goes round its loop for ever."
# ranks = 2
# causes = ["busy-loop"]
# provable = false
# ///
from pathlib import Path

import torch
import torch.distributed as dist


class Run:
    def __init__(self):
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        self.epochs = 0

    def epoch(self):
        Path("onset").touch()
        self.model(torch.randn(4, 8)).sum().backward()
        self.epochs += 1


dist.init_process_group("gloo")
run = Run()
while run.epochs < 3:
    if dist.get_rank() == 0:  # split
        run.epoch()
