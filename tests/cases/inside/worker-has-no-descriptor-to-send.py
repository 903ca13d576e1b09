# /// case
# story = "A dataset keeps its files open. The worker has no descriptor left to hand over a batch that it has announced."
# ranks = 0
# causes = ["resource-exhausted"]
# must_say = ["Too many open files|descriptors", "ulimit"]
# ///
import contextlib
import os
import resource
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    opened = []

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            time.sleep(1)
            open("onset", "w").close()
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            with contextlib.suppress(OSError):
                while True:
                    self.opened.append(open(__file__))
            os.mkdir("exhausted")
            time.sleep(3)
        return torch.ones(4)


batches = iter(DataLoader(Clips(), num_workers=1))
while not os.path.exists("exhausted"):
    time.sleep(0.05)
next(batches)  # blame
