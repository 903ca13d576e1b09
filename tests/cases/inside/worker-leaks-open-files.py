# /// case
# story = "A dataset keeps every file open. Once the worker has no descriptor left, it retries for ever."
# ranks = 0
# causes = ["resource-exhausted"]
# must_say = ["descriptors"]
# ///
import resource
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    opened = []

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 20:
            open("onset", "w").close()
            time.sleep(2)
        for _ in range(1 if index < 20 else 200):
            self.opened.append(open_patiently(__file__))  # blame
        return index


def open_patiently(path):
    while True:
        try:
            return open(path)  # blame
        except OSError:
            time.sleep(0.5)  # blame


def limit(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(Clips(), batch_size=4, num_workers=1, worker_init_fn=limit):
    model(batch.float()).sum().backward()
    optimizer.step()
